"""A large model through some rounds and into the device's folder: the time, and each tier's peak memory.

A node's idle memory is taken to be its peak in the same run with a model of 1 MB.
"""

import argparse
import filecmp
import math
import os
import shutil
import time
from pathlib import Path

from benchmarks.sites import megabytes, sites

RESERVE = 2000  # megabytes left to the rest of the machine


def peaks_with(gigabytes: float, arguments: argparse.Namespace) -> dict[str, float]:
    """In megabytes, by node."""
    os.environ["BALLAST_BYTES"] = str(round(gigabytes * 1e9))
    os.environ["BALLAST_TENSORS"] = str(arguments.tensors)
    settings = {
        "preset": "fedavg",
        "model.source": "ballast:Ballasted",
        "server.rounds": arguments.rounds,
        "edge.rounds": arguments.edge_rounds,
    }
    # One step must beat guessing, or the server would withhold the model.
    settings |= {"client.steps": 1, "client.batch": 1024, "client.lr": 0.5}
    settings |= {"client.train": ["*" if arguments.trained else "head.*"]}
    if arguments.mlp:
        width = math.isqrt(round(gigabytes * 1e9 / 4))
        settings |= {"model.source": "mlp", "model.hidden": [width, width], "client.train": ["*"]}
        settings |= {"client.steps": 4, "client.batch": 32, "client.lr": 0.2 / math.sqrt(width)}

    with sites(settings, edges=0 if arguments.flat else 1, devices=arguments.devices) as fleet:
        shutil.copy(Path(__file__).parent / "workloads" / "ballast.py", fleet.folder)
        peaks, together = dict.fromkeys(fleet.names, 0.0), 0.0

        def ended() -> bool:
            nonlocal together
            peaks.update({name: max(peak, fleet.memory(name, "VmHWM")) for name, peak in peaks.items()})
            together = max(together, sum(map(fleet.memory, peaks)))
            if megabytes("MemAvailable", "/proc/meminfo") < RESERVE:
                raise SystemExit(f"stopped at {together:,.0f} MB, as this machine has no more. Peaks: {peaks}")
            return not any(map(fleet.running, peaks))

        began = time.monotonic()
        fleet.start("server", *fleet.devices)
        for edge in fleet.edges:
            fleet.start(edge, extra=[fleet.config])  # which names the model's code
        seconds = fleet.when(ended, 1800) - began
        fleet.finish(seconds=1)
        sent, received = (fleet.folder / name / "model.safetensors" for name in ("run", "device-0"))
        size = sent.stat().st_size / 1e6
        print(f"{size:,.0f} MB in {seconds:.0f} s from start to exit; verdicts {fleet.verdicts()}")
        print(f"the device's file equals the server's: {filecmp.cmp(sent, received, shallow=False)}")
        print(f"connections given up as silent: {sum(fleet.log(name).count('silent for') for name in fleet.names)}")
        return peaks | {"all at once": together}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.2, help="the model's size (default: %(default)s)")
    parser.add_argument("--flat", action="store_true", help="leave out the edge")
    parser.add_argument("--trained", action="store_true", help="train all of it, so that it also travels up")
    parser.add_argument("--tensors", type=int, default=1, help="that it is cut into (default: %(default)s)")
    parser.add_argument("--mlp", action="store_true", help="train the built-in model, which a device does in NumPy")
    parser.add_argument("--devices", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--edge-rounds", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_args()
    idle, size = peaks_with(0.001, arguments), 1000 * arguments.gigabytes
    for name, peak in peaks_with(arguments.gigabytes, arguments).items():
        print(f"peak of {name}: {peak:,.0f} MB, {(peak - idle[name]) / size:.1f}× the model above {idle[name]:.0f} MB")


if __name__ == "__main__":
    main()
