import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedtier.common.errors import InputError, RunError
from fedtier.link.pki.credentials import load_credentials
from fedtier.link.pki.enrolment import Enrolment, FleetFolder, enrol


def devices(root, *names, **more):
    return enrol(root / "fleet", Enrolment(names, "client", root / "out", **more))[1:]


def serial(root, name):
    return load_credentials(root / "out" / name, "client").identity.serial


def contents(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def test_keys_and_their_folders_are_the_owners_alone(tmp_path):
    devices(tmp_path, "pi")
    keys = [file for file, content in contents(tmp_path).items() if b"PRIVATE KEY" in content]
    assert [(key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) for key in keys] == [(0o600, 0o700)] * 3


def test_enrolling_again_changes_nothing(tmp_path):
    devices(tmp_path, "pi", server_hosts=["hub"])
    before = contents(tmp_path)
    assert devices(tmp_path, "pi", server_hosts=["hub"])[0].result == "unchanged"
    assert contents(tmp_path) == before


def test_revoking_covers_every_serial_so_far_and_only_renewing_lets_the_name_back(tmp_path):
    devices(tmp_path, "pi", "other")
    fleet, first, state = FleetFolder(tmp_path / "fleet"), serial(tmp_path, "pi"), tmp_path / "out" / "pi" / "state"
    state.write_text("kept")
    devices(tmp_path, "pi", renew=True)
    second = serial(tmp_path, "pi")
    assert fleet.revoked() == frozenset()
    assert (fleet.revoke("pi"), fleet.revoke("pi")) == (2, 0)
    assert devices(tmp_path, "pi")[0].remark == "it is revoked"
    assert serial(tmp_path, "pi") == second
    devices(tmp_path, "pi", renew=True)
    assert fleet.revoked() == {first, second}
    assert serial(tmp_path, "pi") not in fleet.revoked()
    assert state.read_text() == "kept"


def test_every_problem_is_listed_before_anything_is_written(tmp_path):
    enrol(tmp_path / "fleet", Enrolment(["north", "south"], "edge", tmp_path / "out"))
    before = contents(tmp_path)
    with pytest.raises(InputError) as refusal:
        devices(tmp_path, "ok", "OK", "../up", "Server", "north", "South", days=0, hosts=["a"], server_hosts=["b:1"])
    parts = ["'b:1'", "--days", "--host", "twice", "'../up'", "reserved", "role cannot", "only in case"]
    assert all(part in problem for part, problem in zip(parts, refusal.value.problems, strict=True))
    assert contents(tmp_path) == before


def test_out_may_be_read_only_where_each_name_has_a_folder_that_is_not(tmp_path, monkeypatch):
    (tmp_path / "out" / "pi").mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path / "out")  # modes do not stop root
    assert devices(tmp_path, "pi")[0].result == "enrolled"
    with pytest.raises(InputError) as refusal:
        devices(tmp_path, "pi", "new", "newer")
    assert [problem.split(" is ")[0] for problem in refusal.value.problems] == [f"--out: {tmp_path / 'out'}"]


def test_another_fleets_credentials_are_not_overwritten_unasked(tmp_path):
    enrol(tmp_path / "old", Enrolment(["pi"], "client", tmp_path / "out"))
    with pytest.raises(InputError, match="not from this FLEET"):
        devices(tmp_path, "pi")
    assert not (tmp_path / "fleet").exists()


@pytest.mark.parametrize("file", ["fleet.json", "authority.pem", "revoked.json"])
@pytest.mark.parametrize("content", [None, b"\xff{"], ids=["lost", "damaged"])
def test_a_broken_fleet_is_named_and_never_started_afresh(tmp_path, file, content):
    devices(tmp_path, "pi")
    (tmp_path / "fleet" / file).unlink()
    if content:
        (tmp_path / "fleet" / file).write_bytes(content)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=file):
        devices(tmp_path, "new")
    assert contents(tmp_path) == before


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "fleet.json").write_text('{"format": 2, "members": 3}')
    with pytest.raises(InputError, match="format 2"):
        FleetFolder(tmp_path)


@pytest.mark.parametrize("failing", range(14))  # seven files are written, each with two syncs
def test_an_enrolment_cut_short_at_any_write_is_finished_by_the_same_command(tmp_path, monkeypatch, failing):
    calls = iter(range(100))

    def sync(_):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(RunError, match="No space"):
        devices(tmp_path, "pi")
    devices(tmp_path, "pi")
    fleet = FleetFolder(tmp_path / "fleet")
    assert fleet.server_credentials().children in load_credentials(tmp_path / "out" / "pi", "client").parents
    fleet.revoke("pi")
    assert serial(tmp_path, "pi") in fleet.revoked()


def test_concurrent_first_enrolments_make_one_fleet_and_lose_nobody(tmp_path):
    names = [f"pi{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda name: devices(tmp_path, name, "shared"), names))
        fleet = FleetFolder(tmp_path / "fleet")
        assert list(pool.map(fleet.revoke, names)) == [1] * 8
    assert [shared.result for _, shared in outcomes].count("enrolled") == 1
    assert fleet.revoked() == {serial(tmp_path, name) for name in names}
    assert len({load_credentials(tmp_path / "out" / name, "client").parents for name in names}) == 1
