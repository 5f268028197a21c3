import pytest

from tests.data.files.cases import cells, load

pytestmark = pytest.mark.usefixtures("either_size")

DAY = 1_706_659_200  # 31 January 2024
AFTERNOON = 14 * 3600 + 5 * 60


def column(folder, texts, **reading):
    table = load(folder, "v;w\n" + "".join(f"{text};x\n" for text in texts), **reading)
    return table.columns["v"], cells(table)["v"]


@pytest.mark.parametrize(
    ("text", "time", "seconds"),
    [
        *((text, "date", DAY) for text in ("2024-01-31", "31.01.2024", "31/01/24", "31 Jan 2024", "January 31, 2024")),
        ("31-JAN-24", "date", DAY),
        ("1/31/2024 2:05 PM", "date", DAY + AFTERNOON),
        ("1/31/2024 12:00:01 am", "date", DAY + 1),
        ("2024-01-31T14:05:00Z", "date", DAY + AFTERNOON),
        ("2024-01-31 16:05:00.25+02:00", "date", DAY + AFTERNOON + 0.25),
        ("2024-01-31T10:35-0330", "date", DAY + AFTERNOON),
        ("14:05", "clock", AFTERNOON),
        ("2:05:00 PM", "clock", AFTERNOON),
    ],
)
def test_times_become_seconds_in_the_first_rows_and_after_them(tmp_path, text, time, seconds):
    for gap in (0, 250):
        found, values = column(tmp_path, ["NA"] * gap + [text])
        assert (found.time, values[-1], found.doubt) == (time, seconds, "")


def test_a_late_date_settles_the_order_of_earlier_ones(tmp_path):
    found, values = column(tmp_path, ["02/01/2024"] * 250 + ["01/31/2024"])
    assert (values[0], values[-1], found.doubt) == (DAY + 86400, DAY, "")


def test_dates_in_either_order_need_the_setting(tmp_path):
    found, _ = column(tmp_path, ["01/01/2024", "01/02/2024"])
    assert "ward.csv, line 3, column 'v': '01/02/2024'" in found.doubt
    assert "data.dates" in found.doubt
    found, values = column(tmp_path, ["01/02/2024"], dates="dmy")
    assert (values, found.doubt) == ([DAY + 86400], "")


@pytest.mark.parametrize(("text", "point", "comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_three_digits_after_a_mark_need_the_setting_or_another_cell(tmp_path, text, point, comma):
    doubt = column(tmp_path, ["7", text])[0].doubt
    assert f"line 3, column 'v': '{text}'" in doubt
    assert "data.decimal" in doubt
    for mark, value in ((".", point), (",", comma)):
        assert column(tmp_path, [text], decimal=mark)[1] == [value]
        found, values = column(tmp_path, [text] * 250 + [f"0{mark}5"])
        assert (values[0], values[-1], found.doubt) == (value, 0.5, "")


def test_stray_texts_stay_beside_the_numbers(tmp_path):
    texts = ["1", "<5", "none", "1_2", "inf", "TRUE", "2e3"]
    assert column(tmp_path, ["0.5", *texts])[1] == [0.5, 1, "<5", "none", "1_2", "inf", "TRUE", 2000]


def test_further_spellings_of_missing_match_by_value(tmp_path):
    _, values = column(tmp_path, ["-9999.0", "-9999", "Unknown", "2"], missing=("-9999", "unknown"))
    assert values == [None, None, None, 2]


def test_a_spelt_column_has_both_numbers_and_texts(tmp_path):
    found, values = column(tmp_path, ["007", " 3.0", "?", "-1"], spelt=frozenset({"v"}), missing=("-1",))
    assert values == ["007", "3.0", None, None]
    assert found.numbers[:2].tolist() == [7, 3]


def test_thousands_of_ids_keep_their_spelling(tmp_path):
    ids = [f"{i:06}" for i in range(21_000)]
    assert column(tmp_path, ids, spelt=frozenset({"v"}))[1] == ids


def test_a_row_counts_even_if_only_a_skipped_column_fills_it(tmp_path):
    assert cells(load(tmp_path, "id,a\n1,\n2,5\n", skipped=frozenset({"id"}))) == {"a": [None, 5]}


def test_numbers_may_be_spelt_as_in_accounts(tmp_path):
    texts = ["$1,200.50", "(0.25)", "0.25-", "-€3", "12.5 %", "１．５", "−2", "#DIV/0!"]
    assert column(tmp_path, texts)[1] == [1200.5, -0.25, -0.25, -3, 0.125, 1.5, -2, None]


@pytest.mark.parametrize(
    ("first", "late", "value"), [("0.5", "?", None), ("0.5", "err", "err"), ("0,5", "1.200", 1200), ("0.5", "2,5", 2.5)]
)
def test_a_column_of_plain_numbers_may_end_otherwise(tmp_path, first, late, value):
    assert column(tmp_path, [first] * 250 + [late])[1] == [0.5] * 250 + [value]
