from pathlib import Path

from tests.ward import rows_of, succeed


def test_the_new_rows_have_every_column_but_the_label(cli):
    succeed(cli, "sample", "a/b")
    ward, new = (rows_of(Path("a/b", name).read_text()) for name in ("ward.csv", "new.csv"))
    assert (len(ward), len(new)) == (3000, 5) and [*new[0], "state"] == [*ward[0]]
    assert len({(row["wing"], row["bed"]) for row in ward}) == 9


def test_a_users_file_is_not_overwritten(cli):
    Path("new.csv").write_text("mine")
    result = cli("sample")
    assert result.returncode == 2 and "new.csv exists" in result.stderr
    assert Path("new.csv").read_text() == "mine" and not Path("ward.csv").exists()
