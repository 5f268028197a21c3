"""Windows is imitated by taking away what it lacks. None of this has run on Windows itself."""

import errno
import os
import subprocess
import sys
import tomllib
from contextlib import ExitStack, nullcontext
from pathlib import Path

import filelock
import pytest

from fedtier.common.errors import RunError
from fedtier.common.storage import files
from fedtier.report.files import in_use, marked_in_use
from tests.deployment.fleet import Deployment
from tests.ward import rows_of, ward, write

CHECKOUT = Path(__file__).parents[1]
# Other packages choose their calls by the system's name, so they are imported before anything is taken away.
WITHOUT_POSIX = """
import importlib, os, pkgutil, shutil, signal, sys
fcntl, sys.modules["fcntl"] = sys.modules.get("fcntl") or __import__("fcntl"), None
import filelock  # which now has no lock of the system's at all
sys.modules["fcntl"] = fcntl
import duckdb, flwr.app, flwr.serverapp, grpc, prometheus_client, sklearn.metrics, torch._dynamo

for name in "fcntl resource pwd grp termios".split():
    sys.modules[name] = None
for name in "fork register_at_fork sched_getaffinity getuid geteuid fchmod chown killpg fdatasync O_DIRECTORY".split():
    vars(os).pop(name, None)
for name in "SIGHUP SIGKILL SIGPIPE SIGALRM SIGUSR1 SIGQUIT alarm pthread_sigmask".split():
    delattr(signal, name)
shutil._use_fd_functions = False

def refuse_folders(path, *arguments, open=os.open, **named):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied", path)
    return open(path, *arguments, **named)

os.open = refuse_folders

import fedtier
from fedtier.cli.main import main
for module in pkgutil.walk_packages(fedtier.__path__, "fedtier."):
    if module.name.split(".")[-1] not in ("__main__", "engine", "app", "export", "graph", "layers"):  # the extras
        importlib.import_module(module.name)
for command in sys.argv[1:]:
    sys.argv = ["fedtier", *command.split()]
    print("$", sys.argv[1])
    try:
        main()
    except SystemExit as end:
        assert not end.code, command
"""


def start(folder, *commands):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-c", WITHOUT_POSIX, *commands]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, encoding="utf-8", errors="replace", **pipes)


def outputs(process):
    """Of each command."""
    try:
        out, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return [part.partition("\n")[2] for part in f"\n{out}".split("\n$ ")[1:]]


def test_the_commands_need_nothing_that_windows_lacks(tmp_path):
    columns = ward()
    columns["상태"] = columns.pop("state")
    write(tmp_path / "ward.csv", columns)
    (tmp_path / "ward.toml").write_text('[data]\nsource = "ward.csv"\nlabel = "상태"\n', encoding="utf-8")
    config, *_, predicted, enrolled, revoked = outputs(
        start(
            tmp_path,
            "init ward.csv --label 상태",
            "simulate ward.toml --set server.rounds=1 --out run",
            "status run",
            "report run",
            "predict run ward.csv",
            "enrol fleet pi --role client --out nodes",
            "revoke fleet pi",
        )
    )
    assert tomllib.loads(config)["data"]["label"] == "상태"
    assert {row["prediction"] for row in rows_of(predicted)} <= {"Ill", "well"} and len(rows_of(predicted)) == 600
    assert "pi: enrolled" in enrolled and "pi: revoked" in revoked


def test_a_server_and_its_device_need_nothing_that_windows_lacks(tmp_path):
    settings = {"server.rounds": 2, "preset": "fedavg"}
    fleet = Deployment(tmp_path, 0, 1, settings)
    commands = [" ".join(map(str, [*fleet.arguments(name), "--log-format", "json"])) for name in fleet.names]
    with ExitStack() as stack:
        nodes = [start(tmp_path, command) for command in commands]
        for node in nodes:
            stack.callback(node.kill)
        for node in nodes:
            outputs(node)
    assert fleet.rounds() == 2 and fleet.model("device-0") == fleet.model()


@pytest.mark.parametrize(("refusals", "content"), [(2, b"new"), (99, b"old")])
def test_a_file_that_another_process_is_reading_is_replaced_when_it_lets_go(tmp_path, monkeypatch, refusals, content):
    file, replace, left = tmp_path / "status.json", Path.replace, iter(range(refusals))

    def refuse_at_first(draft, target):
        if next(left, None) is not None:
            raise PermissionError(13, "Access is denied")
        replace(draft, target)

    file.write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse_at_first)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    with nullcontext() if content == b"new" else pytest.raises(RunError, match="Access is denied"):
        files.write_atomically(file, b"new")
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == content


def test_a_run_is_seen_to_be_in_use_on_a_disk_without_locks(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", refuse)
    with marked_in_use(tmp_path):
        assert in_use(tmp_path)
    assert not in_use(tmp_path)
