import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedtier.data.files import limits
from fedtier.serving.stream import _Past
from tests.serving.logs import START, STEP, log_rows, piped, save_model, text_of
from tests.ward import rows_of, succeed, train

HEADER = "at,load,mode,y\n"


def predicted(output):
    return [float([*row.values()][-1] or "nan") for row in rows_of(output)]


def check_like_a_file(cli, text, pieces=None):
    Path("log.txt").write_bytes(text.encode())
    expected, found = succeed(cli, "predict", "run", "log.txt").stdout, piped(cli, pieces or [text])
    assert found.returncode == 0, found.stderr
    assert [line.rpartition(",")[0] for line in found.stdout.splitlines()] == [
        line.rpartition(",")[0] for line in expected.splitlines()
    ]
    assert predicted(found.stdout) == pytest.approx(predicted(expected), abs=1e-4)


def test_each_line_is_answered_before_the_next_is_sent(cli):
    save_model(window=3, horizon=1)
    command = [sys.executable, "-m", "fedtier", "predict", "run", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for line in text_of(log_rows(5)).splitlines():
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline().startswith(line + ",")
    assert process.returncode == 0


def test_a_trained_model_of_single_rows_answers_as_for_a_file(cli, metrics):
    expected = succeed(cli, "predict", "run", "ward.csv", "--threshold", "0.2").stdout
    assert piped(cli, [Path("ward.csv").read_bytes()], "--threshold", "0.2").stdout == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffAt;Load;MODE;y\r\n13.01.2024 00:00;1,5;eco;20\r\n13.01.2024 00:01;1,234;Full;n/a\r\n",
        "Pump log\nload,kW\n\nat\tload\tmode\ty\nUTC\tkW\t\tdegC\n0\t1\teco\t2\n# a note\n60\t2\t\t3\n120\t3\teco\t4",
        "at load mode y\r1/13/2024 1 eco 2\r1/14/2024   5% eco 2\r2/1/2024 3 eco 2\r",
        'at,load,mode,y,note,prediction\n0,"1,234.5",eco,2,"a, ""b""",x\n60,"1,234",=1,-3,\'=2,y\n',
        HEADER + "0,1,eco,2\n60,2,eco,3\n" + HEADER + "120,3,full,4\ny,mode,load,at\n5,eco,4,180\n",
        "# at,load,mode,y\n2024-03-31T01:59:00+01:00,1,eco,2\n2024-03-31T03:00:00+02:00,2,eco,3\n",
    ],
    ids=["decimal commas", "title and units", "spaces", "quotes and formulas", "rotated", "summer time"],
)
def test_lines_are_read_and_written_as_in_a_file_however_they_are_cut(cli, text):
    save_model(window=3, horizon=1)
    check_like_a_file(cli, text)
    check_like_a_file(cli, text, [bytes([byte]) for byte in text.encode()])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"60,high,eco,3", "column 'load': 'high' is among numbers"),
        (b'60,"1,234",eco,3', "could have a decimal mark"),
        (b"01/02/2024,1,eco,3", "the day or the month first"),
        (b",1,eco,3", "the time is missing"),
        (b"soon,1,eco,3", "'soon' is no date"),
        (b"60,1", "2 cells, but the header has 4"),
        (b'60,1,"eco,3', "is opened and not closed"),
        (b"60,1,\xe9co,3", "not UTF-8"),
        (b"6" * (limits.LINE + 5), "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_answered_with_nothing_and_the_stream_goes_on(cli, line, cause):
    save_model(window=3, horizon=1)
    first, last = HEADER + "0,1,eco,2\r\n", "120,2,full,4\n"
    result, without = piped(cli, [first[:-1], "\n", line, "\n", last]), predicted(piped(cli, [first, last]).stdout)
    assert result.returncode == 2 and "standard input, line 3" in result.stderr and cause in result.stderr
    assert predicted(result.stdout) == pytest.approx([without[0], np.nan, without[1]], nan_ok=True)


def test_a_point_between_semicolons_is_in_doubt_until_a_good_line_settles_it(cli):
    save_model()
    result = piped(cli, ["load;mode\n1.234;eco\n1.5;eco\n1.234;eco\n"])
    assert np.isnan(predicted(result.stdout)).tolist() == [True, False, False] and "decimal mark" in result.stderr


@pytest.mark.parametrize(
    ("text", "cause", "answered"),
    [
        ("", "has no header", 0),
        ("0,1,eco,2\n" * 9, "has no header", 0),
        ("at,load,mode\n", "has no column 'y'", 0),
        (HEADER + "0,1,eco,2\nat,load,mode,z\n60,1,eco,2\n", "has no column 'y'", 1),
    ],
)
def test_a_stream_without_the_models_columns_ends_without_waiting(cli, text, cause, answered):
    def pieces():
        yield text
        raise AssertionError("it waited for more")

    save_model(window=3, horizon=1)
    result = piped(cli, pieces())
    assert result.returncode == 2 and cause in result.stderr and len(rows_of(result.stdout)) == answered


@pytest.mark.parametrize("window", [4, "4min"])
def test_a_late_line_takes_its_place_in_time_and_a_clock_set_back_starts_afresh(cli, window):
    save_model(window=window, horizon=1)
    lines = [f"{START + STEP * i},{i % 5},eco,{18 + i % 4}\n" for i in range(30)]
    ordered = predicted(piped(cli, [HEADER, *lines]).stdout)
    sent = [HEADER, *lines[:20], *lines[21:23], lines[20], *lines[23:], *lines[:9]]
    for pieces in (sent, ["".join(sent)]):
        result = piped(cli, pieces)
        assert predicted(result.stdout)[22:] == pytest.approx([ordered[20], *ordered[23:], *ordered[:9]], abs=1e-4)
        assert result.returncode == 0 and "line 24 is earlier" in result.stderr


@pytest.mark.parametrize("window", [4, "4min"])
@pytest.mark.parametrize("step", [STEP, 0])
def test_a_device_keeps_two_windows_of_its_past_even_if_its_clock_stands_still(cli, window, step):
    past = _Past(save_model(window=window).spec.schema)
    sizes = [len(past.add(np.array([1.0 * step * i]), np.full((1, 2), i, np.float32))[0]) for i in range(50)]
    assert max(sizes) <= 9


def test_a_model_of_images_takes_no_stream(cli):
    train(cli, {"data.source": "digits", "topology.devices": 2})
    result = piped(cli, ["1,2\n"])
    assert result.returncode == 2 and "Give a path" in result.stderr
