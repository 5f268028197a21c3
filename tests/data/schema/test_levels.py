import pytest

from fedtier.data.schema.levels import MISSING, UNSEEN, level, levels_of, look_up
from tests.data.trials import table_of


def test_spellings_of_one_value_are_one_level_and_long_ids_stay_apart():
    assert {level(text) for text in ("3", "3.0", " 3 ", "+3", "3e0")} == {"3"}
    assert (level("-0.0"), level(" Low   SALT "), level("1_0")) == ("0", "low salt", "1_0")
    assert level("Caf\u00e9") == level("cafe\u0301") != level("cafe")
    assert level("03") != "3" and level("0.50") == "0.5"
    assert level("12345678901234567") != level("12345678901234568")


def test_numbers_come_in_order_before_texts_and_keep_their_commonest_spelling():
    cells = ["b", "10", "2.0", "A", "2", "?", "2.0", "a", "A"]
    found = levels_of(table_of({"c": cells, "n": range(9)}, ["c"]).columns["c"])
    assert (found.keys, found.spellings) == (["2", "10", "a", "b"], ["2.0", "10", "A", "b"])
    assert found.codes.tolist() == [3, 1, 0, 2, 0, MISSING, 0, 2, 2]


@pytest.mark.parametrize("spelt", [[], ["c"]])
def test_cells_are_looked_up_whether_or_not_their_spelling_was_kept(spelt):
    column = table_of({"c": ["3.0", "X", "", "7", "1"], "n": range(5)}, spelt).columns["c"]
    assert look_up(column, ["x", "1", "3"]).tolist() == [2, 0, MISSING, UNSEEN, 1]
