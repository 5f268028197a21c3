import io

import numpy as np
import pytest

from fedtier.common.errors import InputError
from fedtier.data.files import read, write_csv, write_parts
from fedtier.data.table import Reading
from tests.data.files.cases import cells, load

DAY = 1_706_659_200  # 31 January 2024


def written(table, extra, **reading):
    write_csv(out := io.StringIO(), table, Reading(**reading), extra)
    return out.getvalue()


def test_predictions_follow_the_rows_as_they_are_spelt(tmp_path):
    skipped = frozenset({"id"})
    table = load(tmp_path, 'Title\n\nID;x;Note;\n007;1,50;"a ""b""";\n;;;\n8;NA;;\n', skipped=skipped)
    extra = {"prediction": ["yes, sure", "no"], "p": np.array([0.25, np.nan])}
    assert (
        written(table, extra, skipped=skipped)
        == 'ID,x,Note,prediction,p\n007,"1,50","a ""b""","yes, sure",0.25\n8,NA,,no,\n'
    )


def test_formulas_stay_text_and_read_back_unchanged(tmp_path):
    table = load(tmp_path, "=a,b\n=1+1,-2.5\n @x,-1e3\n''=y,+3\n")
    out = written(table, {"p": ["-x", "-1", "'=z"]})
    assert out == "'=a,b,p\n'=1+1,-2.5,'-x\n'@x,-1e3,-1\n''=y,+3,''=z\n"
    assert cells(load(tmp_path, out)) == {"=a": ["=1+1", "@x", "'=y"], "b": [-2.5, -1000, 3], "p": ["-x", -1, "'=z"]}


def test_rows_added_since_the_read_are_not_written(tmp_path):
    table = load(tmp_path, "a,b\n1,2\n3,", growing=True)
    table.path.write_text("a,b\n1,2\n3,4\n")
    assert written(table, {"p": [5]}, growing=True) == "a,b,p\n1,2,5\n"


def test_a_column_is_not_written_twice(tmp_path):
    with pytest.raises(InputError, match="'Prediction' already"):
        written(load(tmp_path, "a,Prediction\n1,2\n"), {"prediction": [1]})


def test_arrays_are_written_with_exact_ids(tmp_path):
    np.savez(tmp_path / "a.npz", id=[2**60 + 1], x=[[0.5, np.nan]])
    assert written(read(tmp_path / "a.npz", Reading()), {"p": ["a"]}) == f"id,x0,x1,p\n{2**60 + 1},0.5,,a\n"


@pytest.mark.parametrize("decimal", [None, ",", "."])
def test_parts_read_back_alike_from_tables_that_are_spelt_differently(tmp_path, decimal):
    settings = {"decimal": decimal, "spelt": frozenset({"id"})}
    german = "id;x;day;at\n007;1,234;31.01.2024;14:00\n1.10;0,5;01.02.2024;?\n"
    american = 'DAY,x,id,note\n2/1/2024,"1,234",=a,hi\n1/31/2024,0.5,9,\n'
    tables = [load(tmp_path, german, "a.csv", **settings), load(tmp_path, american, "b.csv", **settings)]
    parts = {tmp_path / "out/one.csv": [2, 0], tmp_path / "two.csv": [1], tmp_path / "none.csv": []}
    write_parts(tables, Reading(**settings), parts)
    one, two, none = (read(path, Reading(**settings)) for path in parts)
    assert cells(one) == {
        "id": ["=a", "007"],
        "x": [1234, 1.234],
        "day": [DAY + 86400, DAY],
        "at": [None, 14 * 3600],
        "note": ["hi", None],
    }
    assert cells(two) == {"id": ["1.10"], "x": [0.5], "day": [DAY + 86400], "at": [None], "note": [None]}
    assert none.rows == 0
    assert not any(column.doubt for column in one.columns.values())


def test_a_row_of_missing_values_stays_a_row(tmp_path):
    np.savez(tmp_path / "a.npz", a=[np.nan, 1], b=[np.nan, 2])
    write_parts([read(tmp_path / "a.npz", Reading())], Reading(), {tmp_path / "part.csv": [0, 1]})
    assert cells(read(tmp_path / "part.csv", Reading())) == {"a": [None, 1], "b": [None, 2]}
