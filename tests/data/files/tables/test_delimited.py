import bz2
import gzip
import lzma

import pytest

from fedtier.common.compression.zstd import zstd
from fedtier.common.errors import InputError
from fedtier.data.files import formats, limits
from tests.data.files.cases import cells, load

pytestmark = pytest.mark.usefixtures("either_size")

CLEAN = "name,dose,count\nab,1.5,1200\ncd,,3\nef,-2.25,4\n"
VALUES = {"name": ["ab", "cd", "ef"], "dose": [1.5, None, -2.25], "count": [1200, 3, 4]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LONG = "a,b\n" + "1,2\n" * 300  # more than is looked at first

SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands with points": SEMICOLONS.replace("1200", "1.200"),
    "thousands with commas": CLEAN.replace("1200", '"1,200"'),
    "thousands with spaces": SEMICOLONS.replace("1200", "1\u202f200,00"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("3\n", "3\r\n"),
    "no last line end": CLEAN.strip(),
    "sep": "sep=;\n" + SEMICOLONS,
    "title": "Ward 3\n\n" + CLEAN,
    "title with commas": "Ward 3, May, final\n\n" + CLEAN,
    "title padded with separators": '"Ward 3";;\n;;\n' + SEMICOLONS,
    "title with Unix line ends": "Ward 3\n\n" + CLEAN.replace("\n", "\r\n"),
    "title with Windows line ends": "Ward 3\r\n\r\n" + CLEAN,
    "empty rows": "\n" + SEMICOLONS.replace("cd", ";;\n\n  \n;\ncd") + ";;;\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "padding and case": CLEAN.replace(",", " , ").replace("dose", "DOSE"),
    **{f"missing as {text}": CLEAN.replace(",,", f",{text},") for text in ("?", "na", "N/A", "NaN", "NULL", "#N/A")},
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_values_however_it_was_saved(tmp_path, way):
    assert cells(load(tmp_path, SAVED[way])) == VALUES


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "w, kg;h, m\n1,5;2,5\n3,5;4,5\n", {"w, kg": [1.5, 3.5], "h, m": [2.5, 4.5]}),
        ("a.csv", "a,b\nx|y,1\nz|w,2\n", {"a": ["x|y", "z|w"], "b": [1, 2]}),
        ("a.csv", "tags\nx;y;z\nu\nx;y;z\nv|w\nu\n", {"tags": ["x;y;z", "u", "x;y;z", "v|w", "u"]}),
        ("a.txt", "Ward 3, May, final\n\na b\n930 583\n660 33\n", {"a": [930, 660], "b": [583, 33]}),
    ],
)
def test_a_mark_in_the_cells_or_the_title_is_not_taken_for_the_separator(tmp_path, name, content, expected):
    assert cells(load(tmp_path, content, name)) == expected


def test_columns_may_be_lined_up_with_spaces(tmp_path):
    assert cells(load(tmp_path, " a    b\n 1  2.5\n10    3\n", "log.txt")) == {"a": [1, 10], "b": [2.5, 3]}


@pytest.mark.parametrize(("suffix", "coder"), [("gz", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_and_cut_ones_refused(tmp_path, suffix, coder):
    packed = coder.compress(CLEAN.encode())
    assert cells(load(tmp_path, packed, f"ward.csv.{suffix}")) == VALUES
    with pytest.raises(InputError, match="cannot be unpacked"):
        load(tmp_path, coder.compress(LONG.encode() * 2000)[:-6], f"ward.csv.{suffix}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "ward.csv: the file is empty"),
        ("a,b\n1,2\n\n3\n4,5\n", "line 4: 1 cells, but the header on line 1 has 2"),
        (LONG + "1,2,3\n", "line 302: 3 cells"),
        (LONG + "1", "line 302: 1 cells"),
        (LONG + '1,"2\n3,4\n', "line 302: a quote"),
        ("a,b\n1,x,2\n3,y,4\n", "line 2: 3 cells"),
        ("Title\n\na,b, a\n1,2,3\n", "line 3: columns 1 and 3 are both called"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1: there are values where the header should be"),
        (LONG.encode() + b"1,caf\xe9\n", "line 302: this is not UTF-8"),
        ("a,b\nERR,ERR\n1,2\n3,4\n", "line 2: this row has only words .* data.header .* data.missing"),
        ("a,b\nx,2\ny,3\nTotal,5\n", "line 4: this row is the total"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        (LONG + "1," + "x" * 140_000 + "\n", "limit of 131,072 characters"),
        ("a," * 1_100_000, "line 1: longer than the limit"),
        (",".join(f"c{i}" for i in range(5001)), "limit of 5,000"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_a_file_may_not_unpack_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED", 1000)
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        load(tmp_path, gzip.compress(LONG.encode()), "ward.csv.gz")


def test_a_place_counts_titles_empty_rows_and_line_breaks_in_cells(tmp_path):
    table = load(tmp_path, 'Title\n\na,b,c\n1,"x\ny",2\n,,\n3,z,4\n')
    assert [table.place(row) for row in (0, 1)] == [f"{tmp_path / 'ward.csv'}, line {line}" for line in (4, 7)]


def test_a_growing_file_is_read_to_its_last_line_end(tmp_path, caplog):
    assert cells(load(tmp_path, "a,b\n1,2\n3,4", growing=True)) == {"a": [1], "b": [2]}
    assert "left out" in caplog.text


def test_a_file_that_grows_during_the_read_gives_no_half_line(tmp_path, monkeypatch):
    original, rest = formats.read_sheet, ["3,4\n5,6"]

    def append_first(*arguments):
        with (tmp_path / "ward.csv").open("a") as file:
            file.write(rest.pop() if rest else "")
        return original(*arguments)

    monkeypatch.setattr(formats, "read_sheet", append_first)
    assert cells(load(tmp_path, "a,b\n1,2\n")) == {"a": [1, 3], "b": [2, 4]}


def test_names_and_cells_are_never_sql_or_patterns(tmp_path):
    (tmp_path / "it's 1.csv").write_text("other\n1\n")
    table = load(tmp_path, '"a""); --",b\'\nx\'); --,1\n', "it's [1].csv")
    assert cells(table) == {'a"); --': ["x'); --"], "b'": [1]}


def test_an_index_without_a_name_and_names_that_are_numbers_are_kept(tmp_path):
    assert cells(load(tmp_path, ",0,1,y\n0,5,6,a\n1,7,8,b\n")) == {
        "column 1": [0, 1],
        "0": [5, 7],
        "1": [6, 8],
        "y": ["a", "b"],
    }


def test_a_header_alone_is_a_table_without_rows(tmp_path):
    assert cells(load(tmp_path, "a,b\n")) == {"a": [], "b": []}
