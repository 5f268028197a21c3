import gzip
import logging

import duckdb
import numpy as np
import pytest

from fedtier.common.errors import InputError
from fedtier.data.files import find, read
from fedtier.data.files.tables import delimited, parquet
from fedtier.data.schema.notation import agreed
from fedtier.data.stacking import stack
from fedtier.data.streaming import Stream
from fedtier.data.table import Reading
from tests.data.files.cases import cells

GROWING = Reading(growing=True)
HEADER, ROW = "n,temp,state\n", "1,2.5,on\n"
EARLY = 2500  # rows, of which the first piece takes most


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE", 2000)
    monkeypatch.setattr(delimited, "SMALL", 0)
    monkeypatch.setattr(parquet, "PIECE", 2000)


def late(text, row=ROW, header=HEADER):
    return header + row * EARLY + text + row * 300


LOGS = {
    "plain": late(""),
    "comments and the header again": "# site A\n" + late("# restart\n" + HEADER + "\n" + ROW + "Sensor timeout\n"),
    "many comments": late(("# pause\n" + ROW * 30) * 20),
    "another order": late("temp,n,state\n" + "7.5,3,off\n" * 500 + HEADER),
    "cells of several lines": late('2,3.5,"a\nb\n# c\n4,5,d"\n' * 300),
    "a cell longer than a piece": late('2,3.5,"' + "a,b\n" * 2000 + '"\n'),
    "Windows line ends": late("2,,off\n").replace("\n", "\r\n"),
    "old line ends": late("2,,off\n").replace("\n", "\r"),
    "mixed line ends": late("2,3,off\r\n" * 300),
    "spaces": late("2,3,off\n").replace(",", "  "),
    "an unfinished line": late("") + "3,4",
    "a late word": late("2,broken,on\n"),
    "a late decimal comma": late("2;0,5;on\n", "1;1,234;on\n", "n;temp;state\n"),
    "a late decimal point": late("2;0.5;on\n", "1;1,234;on\n", "n;temp;state\n"),
    "a mark that is never proved": late("", "1;1,234;on\n", "n;temp;state\n"),
    "a late day first": late("13/02/2024,1\n", "01/02/2024,1\n", "day,x\n"),
    "a late month first": late("02/13/2024,1\n", "01/02/2024,1\n", "day,x\n"),
    "late dates": late("1,2024-01-31,on\n", "1,,on\n"),
    "flags": late("1,1,on\n", "1,true,on\n"),
    "no flags after all": late("1,2,on\n", "1,true,on\n"),
    "a late column without a name": "n,temp,\n1,2,NA\n" + late("1,2,7\n", "1,2,\n", ""),
    "late codes": late("1,0042,on\n", "1,17,on\n"),
    "words in the first row, and later": late("x,y\n", "1,2\n", "a,b\nerror,error\n"),
}
FAULTS = {
    "a short row": late("1,2\n"),
    "bytes that are no text": late("1,2,\udcff\n"),
    "an open quote": late('1,2,"on\n'),
    "another header": late("n,temp,wind\n".replace("wind", "state,wind")) + "1,2\n",
    "a total": HEADER + ROW * 3000 + "3000,7500,Total\n",
}


def whole(source):
    return agreed([read(path, GROWING) for path in find(str(source))], GROWING, known=False)


def in_pieces(source):
    return Stream(str(source), GROWING, known=False).fold(list)


def seen(tables, caplog):
    table, said = stack(tables), set(caplog.messages)
    caplog.clear()
    numbers = {name: np.nan_to_num(column.numbers, nan=-1).tolist() for name, column in table.columns.items()}
    kinds = {name: (column.time, column.shown) for name, column in table.columns.items()}
    doubts = [next((t.columns[name].doubt for t in tables if t.columns[name].doubt), "") for name in table.columns]
    places = [table.place(row) for row in (0, EARLY + 1, table.rows - 1)]
    return cells(table), numbers, kinds, doubts, places, said


@pytest.mark.parametrize("case", LOGS)
def test_pieces_give_the_rows_the_lines_and_the_warnings_of_the_whole(tmp_path, caplog, case):
    caplog.set_level(logging.WARNING)
    (file := tmp_path / "log.txt").write_bytes(LOGS[case].encode())
    assert len(pieces := in_pieces(file)) > 1
    assert seen(pieces, caplog) == seen(whole(file), caplog)


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_in_a_late_piece_gets_the_message_of_the_whole(tmp_path, case):
    (file := tmp_path / "log.csv").write_bytes(FAULTS[case].encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=r"line \d{4}") as expected:
        whole(file)
    with pytest.raises(InputError) as found:
        in_pieces(file)
    assert str(found.value) == str(expected.value)


def test_rotated_and_compressed_files_prove_their_style_to_each_other(tmp_path, caplog):
    (tmp_path / "log.1.csv.gz").write_bytes(gzip.compress(late("", "01/02/2024,1\n", "day,x\n").encode()))
    (tmp_path / "log.csv").write_text(LOGS["a late month first"])
    found = seen(in_pieces(tmp_path), caplog)
    assert found == seen(whole(tmp_path), caplog) and found[0]["day"][0] == 1704153600  # 2 January


def test_parquet_is_read_in_pieces(tmp_path, caplog):
    file = tmp_path / "log.parquet"
    duckdb.sql("SELECT i, if(i = 2800, '0,5', '1,234') AS x FROM range(3000) t(i)").write_parquet(str(file))
    assert len(pieces := in_pieces(file)) == 3
    assert seen(pieces, caplog) == seen(whole(file), caplog)


def test_a_doubt_that_a_later_piece_settles_is_no_error(tmp_path):
    def strict(pieces):
        for piece in pieces:
            if doubt := piece.columns["day"].doubt:
                raise InputError(doubt)
        return "read"

    (tmp_path / "log.csv").write_text(LOGS["a late day first"])
    assert Stream(str(tmp_path), GROWING, known=True).fold(strict) == "read"


def test_a_log_that_rotates_while_it_is_read_loses_no_row(tmp_path):
    (file := tmp_path / "log.csv").write_text(late(""))
    (tmp_path / "log.1.csv").write_text(HEADER + ROW * 5)

    def count(pieces):
        rows = next(pieces).rows
        if not (tmp_path / "log.2.csv").exists():
            file.rename(tmp_path / "log.2.csv")
            file.write_text(HEADER + ROW * 7)
        return rows + sum(piece.rows for piece in pieces)

    assert Stream(str(tmp_path), GROWING, known=True).fold(count) == 5 + EARLY + 300 + 7


def test_lengths_hold_while_the_log_grows_and_not_once_it_has_rotated(tmp_path):
    (file := tmp_path / "log.csv").write_text(late(""))

    def rows():
        return stack(Stream(str(tmp_path), GROWING, known=True, lengths={str(file): 2600}).fold(list)).rows

    assert rows() == 2600
    file.rename(tmp_path / "log.1.csv")
    file.write_text(HEADER + ROW)
    assert rows() == EARLY + 300 + 1


@pytest.mark.parametrize("pattern", ["", "log*"])
@pytest.mark.parametrize("live", ["", HEADER])
@pytest.mark.parametrize("marks", [[".10.gz", ".2.gz", ".1"], ["-20240130.gz", "-20240131.gz", "-20240201"]])
def test_the_files_that_logrotate_leaves_are_one_log_oldest_first(tmp_path, marks, live, pattern):
    for number, mark in enumerate(marks):
        content = f"{HEADER}{number},2.5,on\n".encode()
        (tmp_path / f"log.csv{mark}").write_bytes(gzip.compress(content) if mark.endswith("gz") else content)
    (tmp_path / "log.csv").write_text(live)
    (tmp_path / "log.png.1").write_text("no table")
    assert cells(stack(in_pieces(tmp_path / pattern)))["n"] == [0, 1, 2]
