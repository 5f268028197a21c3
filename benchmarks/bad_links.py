"""A run over slow and lossy links, and one whose links are cut without a word. Needs root."""

import argparse
import time

from benchmarks.sites import Sites, sites

LATENCY, LOSS = 1.0, 0.03  # each way on every link


def outcome(fleet: Sites) -> str:
    holding = sum(fleet.model(name) == fleet.model() for name in fleet.devices)
    return f"verdicts {fleet.verdicts()}; {holding} of {len(fleet.devices)} devices hold the final model"


def lossy(latency: float, loss: float) -> None:
    settings = {"preset": "fedavg", "server.rounds": 3, "edge.rounds": 1}
    with sites(settings, devices=2, link={"latency": latency, "loss": loss}) as fleet:
        began = time.monotonic()
        fleet.start()
        fleet.finish(seconds=600)
        ended = time.monotonic()
        lost, carried = (sum(getattr(link, count) for link in fleet.links.values()) for count in ("lost", "carried"))
        dropped = sum(fleet.log(name).count("silent for") for name in fleet.names[1:])
        print(f"{latency:g} s each way, {lost} of {lost + carried} packets lost: 3 rounds in {ended - began:.0f} s")
        print(f"  from start to exit; {dropped} connections given up; {outcome(fleet)}", flush=True)


def cut(fleet: Sites, child: str) -> None:
    """Cut the link above `child` until both ends have logged it."""
    ends, link = (child, fleet.parent(child)), fleet.links[child]
    before = {name: len(fleet.log(name)) for name in ends}
    noticed: dict[str, float] = {}
    link.cut, began = True, time.monotonic()

    def both_know() -> bool:
        for name in ends:
            if "silent for" in fleet.log(name)[before[name] :]:
                noticed.setdefault(name, time.monotonic() - began)
        return len(noticed) == len(ends)

    mended = fleet.when(both_know)
    link.cut = False
    back = fleet.when(lambda: "connected to" in fleet.log(child)[before[child] :])
    times = " and ".join(f"by {name} after {noticed[name]:.1f} s" for name in ends)
    print(f"cut above {child}: noticed {times}; connected {back - mended:.1f} s after its return", flush=True)


def cuts() -> None:
    with sites({"preset": "fedavg", "server.rounds": 100}, devices=2, link={}) as fleet:
        fleet.start()
        for child in ("device-0", "edge-0"):
            fleet.reach(fleet.rounds() + 5)
            cut(fleet, child)
        fleet.finish()
        print(f"  the run finished: {outcome(fleet)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=LATENCY, help="seconds each way (default: %(default)s)")
    parser.add_argument("--loss", type=float, default=LOSS, help="share of packets (default: %(default)s)")
    arguments = parser.parse_args()
    lossy(arguments.latency, arguments.loss)
    cuts()


if __name__ == "__main__":
    main()
