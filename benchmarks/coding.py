"""Encoding plus decoding as a share of a round, for the fashion workload's model and one of 11 million parameters.

One device, one edge and the server take turns in one process, and the codec's calls on all three are added up. The
round leaves out the server's score on the test data, and nothing waits for a link: either would only lengthen it.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

from benchmarks.presets import WORKLOAD, show
from fedtier.common.compression.serialising import decode
from fedtier.common.compression.top_k import compress
from fedtier.common.model.metrics import evaluate
from fedtier.simulation.api import simulate

HIDDEN = [[200, 200], [2950, 2950]]


def timed(function: Callable, spent: Counter) -> Callable:
    def call(*arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        spent[function] += time.perf_counter() - began
        return result

    return call


def measure(hidden: list[int], preset: str, rounds: int) -> list[str]:
    spent: Counter[Callable] = Counter()
    settings = {"preset": preset, "model.hidden": hidden, "server.rounds": rounds}
    settings |= {"topology.edges": 1, "topology.devices": 1}
    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("fedtier.")]:
            for function in (compress, decode, evaluate):
                if vars(module).get(function.__name__) is function:
                    stack.enter_context(mock.patch.object(module, function.__name__, timed(function, spent)))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        summary = simulate(config=WORKLOAD, settings=settings, out=out, progress=False).summary
    whole, *parts = summary["seconds"] - spent[evaluate], spent[compress], spent[decode]
    milliseconds = [f"{1000 * seconds / rounds:,.0f}" for seconds in (whole, *parts)]
    return [f"{summary['parameters']:,}", *milliseconds, f"{sum(parts) / whole:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="default", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    show(["parameters", "a round, ms", "encoding, ms", "decoding, ms", "share"])
    show(["---:"] * 5)
    for hidden in HIDDEN:
        show(measure(hidden, arguments.preset, arguments.rounds))


if __name__ == "__main__":
    main()
