"""The tests' deployment, started as users start it and measured: on loopback, or each node on a machine of its own."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.network import Link, Network
from fedtier.link.pki.enrolment import Enrolment, enrol
from tests.deployment.fleet import Deployment


def megabytes(field: str, file: str) -> float:
    """A line of one of the kernel's memory tables; 0 once a process has ended."""
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(found[1]) * 1024 / 1e6 if found else 0


class Sites(Deployment):
    def __init__(self, folder: Path, edges: int, devices: int, settings: dict) -> None:
        settings = {"data.source": "digits"} | settings
        super().__init__(folder, edges, devices, settings, forked=False)  # forks would share their memory
        self.links: dict[str, Link] = {}  # by the child's name
        self._prefixes: dict[str, list[str]] = {}

    def spread(self, network: Network, link: dict) -> None:
        """Give each node a machine, with a link to its parent's only."""
        machines = {name: network.machine(name) for name in self.names}
        self._prefixes = {name: machine.prefix for name, machine in machines.items()}
        self.links = {n: network.link(machines[n], machines[self.parent(n)], **link) for n in self.names[1:]}
        self.address = {name: f"{machines[name].address}:9000" for name in self.address}
        enrol(self.fleet, Enrolment(server_hosts=[machines["server"].address]))
        for edge in self.edges:
            hosts = [machines[edge].address]
            enrol(self.fleet, Enrolment(names=[edge], role="edge", out=self.folder, hosts=hosts, renew=True))

    def launch(self, name: str, arguments: list) -> None:
        command = [*self._prefixes.get(name, []), Path(sys.executable).with_name("fedtier"), *map(str, arguments)]
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def start_staying(self) -> None:
        self.start("server")
        self.start(*self.edges, *self.devices, extra=["--stay"])

    def when(self, condition: Callable[[], object], seconds: float = 300) -> float:
        """The moment at which `condition` first holds. No node may fail meanwhile."""

        def failed() -> bool:
            return any(process.poll() for process in self.processes.values())

        self.until(lambda: condition() or failed(), seconds)
        assert not failed(), self.logs()
        return time.monotonic()

    def reach(self, rounds: int) -> tuple[int, float]:
        """Wait for so many rounds. Returns how many there are by then, and when."""
        moment = self.when(lambda: self.rounds() >= rounds)
        return self.rounds(), moment

    def verdicts(self) -> dict[str, int]:
        """On the devices' updates."""
        return self.summary()["verdicts"]

    def memory(self, name: str, field: str = "VmRSS") -> float:
        """Resident megabytes: now, or with `VmHWM` at their peak."""
        return megabytes(field, f"/proc/{self.processes[name].pid}/status") if self.running(name) else 0


@contextmanager
def sites(settings: dict, *, edges: int = 1, devices: int, link: dict | None = None) -> Iterator[Sites]:
    """`link` holds the arguments of `Network.link` for every link; None is loopback."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Network() as network,
        Sites(Path(folder), edges, devices, settings) as fleet,
    ):
        if link is not None:
            fleet.spread(network, link)
        yield fleet
