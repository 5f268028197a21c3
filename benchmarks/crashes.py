"""Kill -9 nodes at random moments, start them again, and compare each run's models with an undisturbed run's.

Run it from the checkout as `python -m benchmarks.crashes`. It exits with status 1 if any model differs.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.deployment.fleet import Deployment
from tests.deployment.kills import SETTINGS, models, run_with_kills

EDGES, DEVICES = 2, 4
ROLES = ["server", "edge", "device"]
LONGEST_DOWN = 2.0  # seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws, kills, same = random.Random(options.seed), Counter[tuple[str, str]](), []
    with tempfile.TemporaryDirectory() as scratch:
        with Deployment(Path(scratch, "undisturbed"), EDGES, DEVICES, SETTINGS) as fleet:
            fleet.start()
            fleet.finish()
            expected = {fleet.model()}
        while kills.total() < options.kills:
            with Deployment(Path(scratch, str(len(same))), EDGES, DEVICES, SETTINGS) as fleet:
                hit = run_with_kills(fleet, draws, draws.sample(ROLES, 3), LONGEST_DOWN)
                same.append(models(fleet) == expected)
                print(hit, "same" if same[-1] else f"DIFFERENT{fleet.logs()}", file=sys.stderr)
            kills.update((moment, name.partition("-")[0]) for moment, name in hit)

    print("| killed | at the start | in a round | after the last round |\n| --- | --- | --- | --- |")
    for role in ROLES:
        print(f"| {role} | {' | '.join(str(kills[moment, role]) for moment in ('start', 'round', 'end'))} |")
    print(f"\n{kills.total()} kills. {sum(same)} of {len(same)} runs ended with the undisturbed model, bit for bit.")
    sys.exit(0 if all(same) else 1)


if __name__ == "__main__":
    main()
