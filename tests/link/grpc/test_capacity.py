import socket
import subprocess
import sys

import pytest

from fedtier.link.grpc.capacity import MAX_CHILDREN, Capacity, raise_file_limit
from tests.deployment.fleet import until
from tests.link.wires import served

resource = pytest.importorskip("resource")
# A parent with few files, which opens one more for each line that it is given.
PARENT = """
import resource, sys, threading
from pathlib import Path
from fedtier.link.pki.enrolment import FleetFolder
from fedtier.link.grpc.server import LinkServer

resource.setrlimit(resource.RLIMIT_NOFILE, (40, 80))
fleet = FleetFolder(Path(sys.argv[1]))
with LinkServer("127.0.0.1:0", fleet.server_credentials(), "client", threading.Event()) as grid:
    print(grid.port, resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
    for _ in sys.stdin:
        print(Path(sys.executable).open("rb").read(1) != b"", flush=True)
"""


@pytest.mark.parametrize(
    ("soft", "hard", "kernel", "expected"),
    [
        (1024, 4096, 4096, 4096),
        (1024, 524_288, 524_288, 65_536),
        (256, resource.RLIM_INFINITY, 10_240, 8192),
        (1024, 4096, 0, 1024),
    ],
)
def test_the_soft_limit_is_raised_as_far_as_the_system_allows(monkeypatch, soft, hard, kernel, expected):
    limits = [soft, hard]

    def setrlimit(_, asked):
        if asked[0] > kernel:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = asked

    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    assert raise_file_limit() == expected and limits == [expected, hard]


def test_with_no_limit_there_is_room_for_the_most_children(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    assert Capacity.of(raise_file_limit()).children >= MAX_CHILDREN


def test_a_full_parent_refuses_a_child_with_the_remedy_and_takes_it_when_another_leaves(wires, monkeypatch, logged):
    monkeypatch.setattr(Capacity, "of", lambda _: Capacity(files=99, connections=9, children=2))
    grid = wires.grid()
    a, b, c = wires.child(grid, "a"), wires.child(grid, "b"), wires.link("c", grid.port)
    logged("refused c at", "99 open files", "ulimit -Hn")
    logged("no connection to", "the parent is full")
    assert served(grid, a, "a") and "c" not in grid.peers
    b.__exit__(None)
    assert served(grid, c, "c")


def test_a_crowd_that_dials_at_once_leaves_the_parent_its_own_files(wires):
    command = [sys.executable, "-c", PARENT, wires.folder / "fleet"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        port, soft = map(int, parent.stdout.readline().split())
        crowd = [socket.create_connection(("127.0.0.1", port), timeout=20) for _ in range(100)]
        assert soft == 80 and crowd[-1].recv(1) == b""
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "True\n"
        for connection in crowd:
            connection.close()
        link = wires.link("a", port)
        until(lambda: link.connections)
