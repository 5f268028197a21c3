import csv
import io

import pytest

from fedtier.common.errors import InputError
from fedtier.data.files import find, read, write_csv, write_parts
from fedtier.data.files.tables import delimited
from fedtier.data.table import Reading
from tests.data.files.cases import cells, load
from tests.data.files.test_formats import workbook

pytestmark = pytest.mark.usefixtures("either_size")

HEADER = "n,temp,wind,state\n"
UNITS = "RN,Deg C,m/s,\n,Avg,Smp,\n"
STATION = "TOA5,Meadow,CR300,1234\n"
BOOT = "Initializing SD card...\ncard 12 ready\n"
INFLUX = "#group,false,false,true\n#datatype,long,double,string\n#default,_result,,\n"

# The lines above the rows, between them and below them.
LOGS = {
    "comments": ("# site A\n# a, b, c, d\n" + HEADER + "# start\n", "# restart, low, battery, now\n", "# end\n"),
    "many comments": ("# remark, 1\n" * 500 + HEADER, "", ""),
    "other comment marks": ("// v2\n" + HEADER, "// pause\n% note\n; note\n*** restart ***\n", "#EOF\n"),
    "comments saved by a spreadsheet": ("# site A,,,\n" + HEADER, "# moved,,,\n#moved,,,\n", "Source: the lab,,,\n"),
    "a comment with a quote": ('# the "north, mast\n' + HEADER, '# a 5,"inch pipe\n', ""),
    "a comment below the rows only": (HEADER, "", "# written, by, the, logger\n"),
    "a header as a comment": ("# site A\n# " + HEADER, "# " + HEADER, ""),
    "a header and units as comments": ("#" + HEADER + "#no,degC,m/s,-\n", "", ""),
    "station and units": (STATION + HEADER + UNITS, STATION.replace("1234", "99") + HEADER + UNITS, ""),
    "units in brackets": (HEADER + "[-],[°C],(km/h),[text]\n", "", ""),
    "descriptions": (HEADER + "Record number,Air temperature,Wind speed,Valve state\n" + UNITS, "", ""),
    "the header again": (HEADER + HEADER, HEADER, HEADER),
    "the header again in another case": (HEADER, HEADER.upper(), ""),
    "files that were joined": ("\ufeff" + HEADER, "\ufeff" + HEADER, ""),
    "serial monitor": (BOOT + HEADER, "Sensor timeout\n" + BOOT.replace("12", "7") + HEADER, "all done\n"),
    "annotations": (INFLUX + HEADER, "\n" + INFLUX + HEADER, "\n"),
    "settings above": ("Serial,1234\nRate,10\nChannels,3,,\n\n" + HEADER, "", ""),
    "a logger's own units": (STATION + HEADER + "RN,,,\n,Smp,Smp,\n", "", ""),
    "a single unit of any kind": (HEADER + ",FNU,,\n", "", ""),
    "statistics": (HEADER + "Minimum,0.5,0,\n", "", "Max,9.5,6,\nStd. Dev,2.5,2,\n"),
    "a wrapped header": ('"n","temp\n","wind\r\n",state\n', "", ""),
}


def rows(start, stop):
    return "".join(f"{n},{n}.5,{n % 7},{'open' if n % 2 else 'shut'}\n" for n in range(start, stop))


def log(way, half):
    above, between, below = LOGS[way]
    return above + rows(0, half) + between + rows(half, 2 * half) + below


@pytest.mark.parametrize("half", [2, 300])
@pytest.mark.parametrize("way", LOGS)
def test_lines_that_are_not_rows_are_skipped_and_predictions_stay_beside_their_rows(tmp_path, caplog, way, half):
    clean = load(tmp_path, HEADER + rows(0, 2 * half), "clean.csv")
    assert not caplog.text
    table = load(tmp_path, log(way, half))
    assert cells(table) == cells(clean)
    assert caplog.text.count("skipped") == (way != "a wrapped header")
    write_csv(out := io.StringIO(), table, Reading(), {"guess": range(2 * half)})
    assert [(row["n"], row["guess"]) for row in csv.DictReader(io.StringIO(out.getvalue()))] == [
        (str(n), str(n)) for n in range(2 * half)
    ]


@pytest.mark.parametrize(
    "way", [way for way in LOGS if "quote" not in way and "joined" not in way and "many" not in way]
)
def test_a_workbook_is_read_likewise(tmp_path, way):
    path = workbook(tmp_path / "a.xlsx", csv.reader(io.StringIO(log(way, 5))))
    assert cells(read(path, Reading(label="state"))) == cells(load(tmp_path, HEADER + rows(0, 10)))


def test_the_skipped_lines_are_named_and_counted_in_places_and_parts(tmp_path, caplog):
    table = load(tmp_path, log("station and units", 300))
    assert "lines 1, 3, 4, 305, 306, 307, 308" in caplog.text
    assert table.place(300).endswith("line 309")
    write_parts([table], Reading(), {tmp_path / "part.csv": [299, 300]})
    assert (tmp_path / "part.csv").read_text() == HEADER + rows(299, 301)


def test_quoted_lines_above_the_rows_need_no_copy_of_the_file(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "rewritten")
    head = "".join('"' + line.replace(",", '","') + '"\r\n' for line in (STATION + HEADER + UNITS).splitlines())
    assert cells(load(tmp_path, head + rows(0, 300).replace("\n", "\r\n"), "a.dat"))["n"] == [*range(300)]


@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize(
    ("usual", "row"),
    [
        ("a1,1,2", "#12,3,4"),
        ("a1,1,2", "# 12,3,4"),
        ("a1,1,2", "#12,,"),
        ("a1,1,2", "#N/A,#N/A,#N/A"),
        ("a1,1,2", "#ff0000,3,4"),
        ("a1,1,2", "# of beds,3,4"),
        ("a1,1,2", "name,3,4"),
        ("a1,1,2", "a2,<5,<3"),
        ("a1,1,2", "a new bed,,"),
        ("#1,1,2", "#a,,"),
        ("7,1,2", "#12,3,4"),
        ("7,1,2", "#N/A,3,4"),
        ("7,1,2", "#NAME?,,"),
        ("7,1,2", "--,--,--"),
        ("7,1,2", "8,error,unavailable"),
        ("red,hot,dry", "#sun,cold,wet"),
    ],
)
def test_a_row_is_never_taken_for_a_comment_or_for_units(tmp_path, caplog, usual, row, before):
    content = "name,x,y\n" + f"{usual}\n" * before + f"{row}\n" + f"{usual}\n" * 5
    assert load(tmp_path, content, missing=("<5", "--")).rows == before + 6
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "buoy.txt",
            "#YY  MM mm WVHT\n#yr  mo mn    m\n2024 03 00 1.66\n# a gap\n2024 04 10 2.5\n",
            {"yy": [2024, 2024], "mm (upper case)": ["03", "04"], "mm (lower case)": ["00", "10"], "wvht": [1.66, 2.5]},
        ),
        ("numpy.txt", "# made by savetxt today\n# x y\n1.0 2.0\n3.0 4.0\n", {"x": [1, 3], "y": [2, 4]}),
        ("numbered.txt", "# x y\n1 5 6\n2 7 8\n", {"#": [1, 2], "x": [5, 7], "y": [6, 8]}),
        (
            "hobo.csv",
            '"Plot Title: 2087"\n"#","Temp, °F (S/N: 2087)","Stopped"\n1,70.5,\n2,71.5,Logged\n',
            {"#": [1, 2], "temp, °f (s/n: 2087)": [70.5, 71.5], "stopped": [None, "Logged"]},
        ),
        (
            "labview.lvm",
            "LabVIEW Measurement\t\nWriter_Version\t2\nSeparator\tTab\nDate\t2024/03/14\n***End_of_Header***\t\n\t\n"
            "Channels\t2\t\t\nSamples\t2\t2\t\nY_Unit_Label\tVolts\tVolts\t\nX0\t0.0\t0.0\t\n***End_of_Header***\t\t\t\n"
            "X_Value\tForce\tStrain\tComment\n0.0\t1.5\t2.5\n0.1\t3.5\t4.5\tknock\n" + "0.2\t5.5\t6.5\n" * 9,
            {
                "x_value": [0, 0.1, *[0.2] * 9],
                "force": [1.5, 3.5, *[5.5] * 9],
                "strain": [2.5, 4.5, *[6.5] * 9],
                "comment": [None, "knock", *[None] * 9],
            },
        ),
        ("off.csv", "t,x\n00:01,1\n#00:02,2\n# 00:03,3\n00:04,4\n", {"t": [60, 240], "x": [1, 4]}),
        ("sizes.csv", "a,b\nx,L\ny,L\nz,42\n", {"a": ["x", "y", "z"], "b": ["L", "L", 42]}),
        ("years.csv", "id,2021,b\nx,7,open\ny,<5,shut\n", {"id": ["x", "y"], "2021": [7, "<5"], "b": ["open", "shut"]}),
        ("tags.csv", "a,b\n#red,x\n# one,y\n#red,z\n", {"a": ["#red", "# one", "#red"], "b": ["x", "y", "z"]}),
        ("usgs.txt", "# USGS\n#\nsite\tflow\n15s\t14n\nA\t1.5\nB\t2\n", {"site": ["A", "B"], "flow": [1.5, 2]}),
        ("volts.csv", "id,V\n-,V\n#1,5\n#restart\nid,V\n-,V\n#2,6\n", {"id": ["#1", "#2"], "v": [5, 6]}),
        ("spaces.txt", "id x y\na 1 2\n# the end\n", {"id": ["a"], "x": [1], "y": [2]}),
        ("keys.csv", "Serial,12\nRate,10\n\nbed,x\na,1\nb,2\n", {"bed": ["a", "b"], "x": [1, 2]}),
        ("padded.csv", "Serial,12,\nbed,x,y\na,1,u\nb,2,v\n", {"bed": ["a", "b"], "x": [1, 2], "y": ["u", "v"]}),
        ("sparse.csv", "# a,b\n1,\n# a,b\n2,3\n", {"a": [1, 2], "b": [None, 3]}),
        ("moved.csv", "a,b\n1,2\nb,a\n3,4\na,b\n5,6\n", {"a": [1, 4, 5], "b": [2, 3, 6]}),
        ("words.csv", "# a, note\na,b\nx,y\na,b\n# a, note\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("counts.csv", "# of beds,#staff\n1,2\n", {"# of beds": [1], "#staff": [2]}),
        ("psql.csv", "bed,x\na,1\nSensor timeout\nb,2\n(2 rows)\n", {"bed": ["a", "b"], "x": [1, 2]}),
        ("stamped.csv", "t,x\n00:01,1\n00:02 logger restarted\n00:04,4\n", {"t": [60, 240], "x": [1, 4]}),
        ("break.csv", 'a,b\r\n"x\n# y",1\r\nz,2\r\n', {"a": ["x\n# y", "z"], "b": [1, 2]}),
    ],
)
def test_what_instruments_write_is_read(tmp_path, name, content, expected):
    assert cells(load(tmp_path, content, name)) == expected


def test_a_workbook_may_have_line_breaks_in_its_header_and_first_row(tmp_path):
    table = read(workbook(tmp_path / "a.xlsx", [["bed", "pulse\n(bpm)"], ["a\nb", 60], ["c", 70]]), Reading())
    assert cells(table) == {"bed": ["a\nb", "c"], "pulse (bpm)": [60, 70]}
    assert table.columns["pulse (bpm)"].name == "pulse (bpm)"


@pytest.mark.parametrize("header", ["n,temp,rain,state\n", "n,hum,rain,valve\n", "# n,temp,rain,state\n"])
def test_a_later_header_with_other_columns_is_refused(tmp_path, header):
    with pytest.raises(InputError, match=r"line 302: a new header .*'rain'.*'wind'"):
        load(tmp_path, HEADER + rows(0, 300) + header + rows(0, 3))


@pytest.mark.parametrize("content", [rows(0, 3) + HEADER + rows(3, 9), HEADER + rows(0, 3) + "3,3.\n" + HEADER])
def test_rows_above_the_header_and_rows_cut_short_are_not_dropped(tmp_path, content):
    with pytest.raises(InputError, match=r"line 1: there are values .* data\.header|line 5: 2 cells"):
        load(tmp_path, content)


def test_the_label_or_the_setting_tells_a_header_from_a_line_of_words(tmp_path):
    content, clean = "Meadow,North,Hourly,Mast\n" + HEADER + rows(0, 9), cells(load(tmp_path, HEADER + rows(0, 9)))
    assert cells(load(tmp_path, content, label="state")) == cells(load(tmp_path, content, header=2)) == clean
    assert cells(load(tmp_path, rows(0, 3) + HEADER + rows(0, 9), header=4, label="state")) == clean
    assert cells(load(tmp_path, "9,5\n1,2\n", header=1)) == {"9": [1], "5": [2]}


@pytest.mark.parametrize("above", ["7246,39.7,-105.1,CO\n", "lat,lon,height,zone\n52.5,13.4,38,0\n\n"])
def test_the_label_tells_a_header_from_a_station_line_of_numbers(tmp_path, above):
    assert cells(load(tmp_path, above + HEADER + rows(0, 9), label="state")) == cells(
        load(tmp_path, HEADER + rows(0, 9))
    )


def test_a_row_cut_short_after_a_name_of_several_words_is_no_message(tmp_path):
    with pytest.raises(InputError, match="line 3: 1 cells"):
        load(tmp_path, "ward,x\nnorth wing,1\nsouth wing\nnorth wing,2\n")


@pytest.mark.parametrize("label", ["state", "absent"])
@pytest.mark.parametrize("header", [2, 3, 5, 99])
def test_a_saved_header_line_does_not_cut_a_file_that_starts_with_its_header(tmp_path, header, label):
    for content in (HEADER + "RN,degC,m/s,\n" + rows(0, 2) + HEADER + rows(2, 9), "a,state\n" + "x,y\nz,w\n" * 4):
        assert cells(load(tmp_path, content, header=header, label=label)) == cells(load(tmp_path, content))


def test_columns_that_differ_by_case_are_kept_in_any_order_and_written_as_spelt(tmp_path):
    table = load(tmp_path, "MM,mm,Mm\n1,2,3\n")
    assert cells(table) == cells(load(tmp_path, "Mm,mm,MM\n3,2,1\n", "other.csv"))
    assert cells(table) == {"mm (upper case)": [1], "mm (lower case)": [2], "mm (capitals 1)": [3]}
    write_csv(out := io.StringIO(), table, Reading(), {})
    assert out.getvalue() == "MM,mm,Mm\n1,2,3\n"
    assert cells(load(tmp_path, "T,t\n1,2\n", label="t")) == {"t (upper case)": [1], "t": [2]}


def test_a_folder_gives_loggers_files_but_no_binary_ones_and_no_programs_log(tmp_path):
    (tmp_path / "run.log").write_text("a\n1\n")
    assert find(str(tmp_path)) == [tmp_path / "run.log"]
    for name, content in {"a.dat": b"a\n1\n", "b.csv": b"a\n1\n", "c.dat": b"\0\1"}.items():
        (tmp_path / name).write_bytes(content)
    assert find(str(tmp_path)) == [tmp_path / "a.dat", tmp_path / "b.csv"]


def test_words_that_are_listed_as_missing_make_a_row(tmp_path):
    table = load(tmp_path, "a,b\noff,fault\n1,2\nno signal,\n3,4\n", missing=("off", "fault", "no signal"))
    assert cells(table) == {"a": [None, 1, None, 3], "b": [None, 2, None, 4]}


def test_a_trained_models_names_show_the_header_and_how_it_spelt_its_columns(tmp_path):
    def names(content, *features):
        return [
            column.name for column in load(tmp_path, content, label="y", names=frozenset(features)).columns.values()
        ]

    assert names("Meadow,North\ntemp,wind\n1,2\n", "temp", "wind") == ["temp", "wind"]
    assert names("#rooms,area\n1,2\n") == ["rooms", "area"]
    assert names("#rooms,area\n1,2\n", "#rooms") == ["#rooms", "area"]
    assert names("MM,area\n1,2\n", "MM (upper case)") == ["MM (upper case)", "area"]
    assert names("pulse,PULSE\n1,2\n", "pulse") == ["pulse", "PULSE (upper case)"]
