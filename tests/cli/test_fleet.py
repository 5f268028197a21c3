import shlex
import subprocess
import sys

import pytest

from fedtier.link.pki.credentials import load_credentials
from fedtier.link.pki.enrolment import FleetFolder

NORTH = ("enrol", "fleet", "north", "--role", "edge", "--out", "out")


def test_an_edge_is_enrolled_revoked_and_let_back_in(cli):
    assert "north: enrolled in out/north" in cli(*NORTH).stdout
    assert "nothing changed; it was not enrolled for gate" in cli(*NORTH, "--host", "gate").stdout
    typo = cli("revoke", "fleet", "nroth")
    assert (typo.returncode, "Did you mean north?" in typo.stderr) == (2, True)
    assert cli("revoke", "fleet", "server").returncode == 2
    assert cli("revoke", "fleet", "north").stdout == "north: revoked\n"
    assert "it is revoked" in cli(*NORTH).stdout
    assert cli(*NORTH, "--renew").stdout == "north: renewed in out/north\n"


def test_the_server_is_renewed_without_names_and_only_when_asked(cli, tmp_path):
    serials = []
    for options in (["--server-host", "a"], ["--server-host", "a"], ["--server-host", "b"], ["--renew-server"]):
        assert cli("enrol", "fleet", *options).returncode == 0
        serials.append(FleetFolder(tmp_path / "fleet").server_credentials().identity.serial)
    assert [serials.index(serial) for serial in serials] == [0, 0, 2, 3]


def test_flags_come_from_the_environment(cli, tmp_path, monkeypatch):
    for flag, value in {"ROLE": "client", "OUT": "out", "DAYS": "2"}.items():
        monkeypatch.setenv(f"FEDTIER_{flag}", value)
    cli("enrol", "fleet", "pi")
    identity = load_credentials(tmp_path / "out" / "pi", "client").identity
    assert identity.expires - identity.not_before == 3 * 86400


@pytest.mark.parametrize(
    ("command", "parts"),
    [("enrol fleet pi", ["--role", "--out"]), ("enrol fleet", ["no NAME"]), ("revoke fleet pi", ["no FLEET"])],
)
def test_bad_input_is_named_and_leaves_nothing(cli, tmp_path, command, parts):
    done = cli(*command.split())
    assert done.returncode == 2
    assert all(part in done.stderr for part in parts)
    assert not list(tmp_path.iterdir())


def test_managing_a_fleet_needs_no_pytorch():
    code = (
        "import sys, fedtier.cli.main, fedtier.link.pki.enrolment, fedtier.report.live; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_signing_key_can_be_moved_out_of_the_fleet_and_used_from_there(cli, tmp_path):
    cli(*NORTH)
    key = (tmp_path / "fleet/authority.pem").read_bytes()
    assert cli("enrol", "fleet", "--signing-key", "key.pem").returncode == 0
    assert ((tmp_path / "key.pem").read_bytes(), (tmp_path / "fleet/authority.pem").exists()) == (key, False)
    lacking = cli(*NORTH, "--renew")
    assert (lacking.returncode, "--signing-key" in lacking.stderr) == (2, True)
    assert "renewed" in cli(*NORTH, "--renew", "--signing-key", "key.pem").stdout
    assert cli("revoke", "fleet", "north").stdout == "north: revoked\n"


def test_a_signing_key_is_never_overwritten_or_used_for_another_fleet(cli, tmp_path):
    cli("enrol", "other", "--renew-server", "--signing-key", "other.pem")
    other = (tmp_path / "other.pem").read_bytes()
    assert not (tmp_path / "other/authority.pem").exists()
    assert "exists" in cli(*NORTH, "--signing-key", "other.pem").stderr
    assert cli(*NORTH).returncode == 0
    for file, words in {"other.pem": "another FLEET", "fleet/key.pem": "inside", "no/key.pem": "folder"}.items():
        assert words in cli("enrol", "fleet", "--signing-key", file).stderr
    assert cli("enrol", "fleet", "--signing-key", "key.pem").returncode == 0
    assert "another FLEET" in cli(*NORTH, "--renew", "--signing-key", "other.pem").stderr
    assert (tmp_path / "other.pem").read_bytes() == other


def test_the_commands_that_split_prints_for_secure_sums_keep_the_signing_key_out_of_the_fleet(cli, tmp_path):
    (tmp_path / "c.toml").write_text('data.source = "digits"\nprivacy.group = 2\ntopology = { edges = 1, devices = 2 }')
    for line in cli("split", "c.toml", "--out", "out", "--share-rows").stdout.splitlines():
        if line.startswith("fedtier "):
            assert cli(*shlex.split(line)[1:]).returncode == 0
    assert (tmp_path / "out/signing.pem").exists() and not (tmp_path / "out/fleet/authority.pem").exists()
