"""Resident memory of each tier over 500 rounds of the digits model, under the default preset."""

from benchmarks.sites import sites

MARKS = [10, 100, 200, 300, 400, 500]


def main() -> None:
    # The run is longer than the last mark, so that every tier is still in its rounds when it is measured.
    with sites({"server.rounds": 2 * MARKS[-1], "client.steps": 2}, devices=2) as fleet:
        fleet.start()
        print("round " + "".join(f"{name + ', MB':>14}" for name in fleet.names))
        for mark in MARKS:
            fleet.reach(mark)
            print(f"{mark:5} " + "".join(f"{fleet.memory(name):14.1f}" for name in fleet.names), flush=True)


if __name__ == "__main__":
    main()
