"""Machines as network namespaces, joined by links that can be slow, lossy or cut. Needs root, `ip` and `tc`.

A link is a TUN device on each machine and a thread that carries IP packets between the two. TCP is the kernel's own,
with its retransmissions, and no netem is needed. Nothing has a route out of these namespaces.
"""

import ctypes
import fcntl
import json
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CLONE_NEWNET, TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x40000000, 0x400454CA, 0x0001, 0x1000


@dataclass(frozen=True)
class Machine:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command to run it on this machine, under the same process id."""
        return ["ip", "netns", "exec", self.namespace]

    def run(self, command: str) -> str:
        return subprocess.run([*self.prefix, *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout

    def open_tun(self, name: str) -> int:
        def inside() -> int:
            with Path("/run/netns", self.namespace).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")
            tun = os.open("/dev/net/tun", os.O_RDWR)
            fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
            return tun

        with ThreadPoolExecutor(1) as thread:  # only this thread changes its namespace
            return thread.submit(inside).result()


@dataclass(frozen=True)
class Traffic:
    """Bytes of IP packets, headers and retransmissions included."""

    up: int
    down: int


class Link:
    """`latency` (seconds), `loss` (a share of the packets) and `rate` (bit/s) hold each way. `cut` drops all."""

    def __init__(
        self, name: str, child: Machine, parent: Machine, latency: float, loss: float, rate: int | None
    ) -> None:
        self.latency, self.loss, self.cut = latency, loss, False
        self.carried = self.lost = 0  # packets
        self._name, self._child, self._open = name, child, True
        self._ends = child.open_tun(name), parent.open_tun(name)
        for near, far in ((child, parent), (parent, child)):
            near.run(f"ip link set {name} addrgenmode none")  # or IPv6's own chatter would be counted
            near.run(f"ip address add {near.address} peer {far.address} dev {name}")
            near.run(f"ip link set {name} up")
            if rate:
                near.run(f"tc qdisc add dev {name} root tbf rate {rate}bit burst 4kb latency 400ms")
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def traffic(self) -> Traffic:
        """So far, by the child's kernel."""
        (device,) = json.loads(self._child.run(f"ip -json -stats link show {self._name}"))
        return Traffic(device["stats64"]["tx"]["bytes"], device["stats64"]["rx"]["bytes"])

    def close(self) -> None:
        self._open = False
        self._thread.join()
        for end in self._ends:
            os.close(end)

    def _carry(self) -> None:
        draws, (one, other) = random.Random(self._name), self._ends
        flying: deque[tuple[float, int, bytes]] = deque()  # when it arrives, and where
        while self._open:
            wait = max(0, flying[0][0] - time.monotonic()) if flying else 0.2
            for end in select.select(self._ends, [], [], wait)[0]:
                packet = os.read(end, 1 << 16)
                if self.cut or draws.random() < self.loss:
                    self.lost += 1
                else:
                    self.carried += 1
                    flying.append((time.monotonic() + self.latency, other if end == one else one, packet))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*flying.popleft()[1:])


class Network(ExitStack):
    """Removes its machines and links on exit."""

    def __enter__(self) -> Self:
        self.machines: dict[str, Machine] = {}
        self.links: list[Link] = []
        return super().__enter__()

    def machine(self, name: str) -> Machine:
        machine = Machine(f"fedtier-{os.getpid()}-{name}", f"10.77.0.{len(self.machines) + 1}")
        subprocess.run(["ip", "netns", "add", machine.namespace], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", machine.namespace], check=True)
        machine.run("ip link set lo up")
        self.machines[name] = machine
        return machine

    def link(
        self, child: Machine, parent: Machine, *, latency: float = 0, loss: float = 0, rate: int | None = None
    ) -> Link:
        link = Link(f"link{len(self.links)}", child, parent, latency, loss, rate)
        self.callback(link.close)
        self.links.append(link)
        return link
