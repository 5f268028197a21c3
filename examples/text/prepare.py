"""Divide a CSV with the columns `text` and `label` into data/: a file for each device, and the held-out rows."""

import argparse
import csv
import random
from pathlib import Path

DATA = Path(__file__).parent / "data"


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def prepare(source, devices=4):
    with Path(source).open(newline="", encoding="utf-8-sig") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    draw = random.Random(0)
    draw.shuffle(rows)
    labels, twentieth = sorted({label for _, label in rows}), len(rows) // 20

    (DATA / "devices").mkdir(parents=True)
    (DATA / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
    for name, size in {"test": 5 * twentieth, "validation": 3 * twentieth, "public": twentieth}.items():
        write(DATA / f"{name}.csv", rows[:size])
        rows = rows[size:]

    # Each label is divided among the devices in shares from a Dirichlet distribution of concentration 1.
    shares = {label: [draw.expovariate(1) for _ in range(devices)] for label in labels}
    owners = [draw.choices(range(devices), shares[label])[0] for _, label in rows]
    for device in range(devices):
        own = [row for row, owner in zip(rows, owners, strict=True) if owner == device]
        write(DATA / "devices" / f"device-{device}.csv", own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="CSV")
    parser.add_argument("--devices", type=int, default=4)
    if DATA.exists():
        parser.error(f"{DATA} exists already. Delete it to start again.")
    prepare(**vars(parser.parse_args()))
