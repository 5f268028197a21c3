"""The fashion workload's model in a real deployment, each node on a machine of its own. Needs root.

`counters` compares the bytes that a run counts with the kernel's. `time` gives the time to an accuracy on slow links.
"""

import argparse
import json
import time
import tomllib

from benchmarks.presets import WORKLOAD, show
from benchmarks.sites import sites
from fedtier.common.config.settings import dotted


def workload(preset: str, rounds: int) -> dict:
    """With few devices, all of which are asked."""
    settings = {k: v for k, v in dotted(tomllib.loads(WORKLOAD.read_text())).items() if not k.startswith("topology")}
    return settings | {"preset": preset, "server.rounds": rounds}


def counters(preset: str, arguments: argparse.Namespace) -> None:
    with sites(workload(preset, arguments.rounds), devices=arguments.devices, link={}) as fleet:
        fleet.start()
        fleet.finish(seconds=1800)
        counted = fleet.summary()["bytes"]
        for tier, names in (("device", fleet.devices), ("edge", fleet.edges)):
            traffic = [fleet.links[name].traffic() for name in names]
            ways = {
                way: (counted[f"{tier}_{way}"], sum(getattr(link, way) for link in traffic)) for way in ("up", "down")
            }
            ways["both ways"] = tuple(map(sum, zip(*ways.values(), strict=True)))
            for way, (ours, kernels) in ways.items():
                show([f"`{preset}`", f"{tier}s, {way}", f"{ours:,}", f"{kernels:,}", f"{kernels / ours - 1:+.1%}"])


def time_to_target(preset: str, arguments: argparse.Namespace) -> None:
    # A deadline that no honest node misses, however slow the link.
    settings = workload(preset, arguments.rounds) | {"server.deadline": 3600.0, "edge.deadline": 3600.0}
    with sites(settings, devices=arguments.devices, link={"rate": arguments.rate}) as fleet:
        began, lines = time.monotonic(), []
        fleet.start()
        while len(lines) < arguments.rounds and (not lines or lines[-1]["metrics"]["accuracy"] < arguments.target):
            ended = fleet.when(lambda: fleet.rounds() > len(lines), 3600)
            lines.append(json.loads((fleet.out / "history.jsonl").read_text().splitlines()[len(lines)]))
        seconds, accuracy = sum(line["seconds"] for line in lines), lines[-1]["metrics"]["accuracy"]
        reached = f"{accuracy:.1%}" + ("" if accuracy >= arguments.target else ", short of the target")
        show([f"`{preset}`", str(len(lines)), reached, f"{seconds:.0f}", f"{ended - began:.0f}"])


MEASURES = {
    "counters": (counters, ["preset", "link", "counted, bytes", "kernel, bytes", "difference"]),
    "time": (time_to_target, ["preset", "rounds", "accuracy", "seconds in rounds", "seconds from the start"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--presets", nargs="+", default=["fedavg", "default"], help="default: fedavg default")
    parser.add_argument("--devices", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=25, help="at most, for `time` (default: %(default)s)")
    parser.add_argument("--target", type=float, default=0.75, help="accuracy, for `time` (default: %(default)s)")
    parser.add_argument("--rate", type=int, default=1_000_000, help="bit/s, for `time` (default: %(default)s)")
    arguments = parser.parse_args()
    measure, header = MEASURES[arguments.measure]
    show(header)
    show(["---"] + ["---:"] * (len(header) - 1))
    for preset in arguments.presets:
        measure(preset, arguments)


if __name__ == "__main__":
    main()
