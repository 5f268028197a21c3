"""Time and memory of loading a sensor log, against DuckDB alone.

python benchmarks/loading.py [--rows 5000000] [--files 300] [--style plain|european] [--repeats 1]

Each reading runs in a process of its own, and the quickest of --repeats counts. DuckDB alone either fills a table of
its own, or NumPy arrays. The whole load also cuts the rows, makes the schema, and encodes each device's rows.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from fedtier.common.config.loading import resolve
from fedtier.data.files import find, read
from fedtier.data.files.tables.sql import literal
from fedtier.data.table import Reading
from fedtier.data.trial import load_trial

READING = Reading(spelt=frozenset({"device", "activity"}), label="activity")
READERS = ("DuckDB to a table", "DuckDB to arrays", "fedtier, reading", "fedtier, whole load")


def make(path: Path, rows: int, style: str) -> None:
    """A device, a time, seven measurements of which one has gaps, a counter and a class."""
    european = style == "european"
    values = [f"round((hash(i, {k}) % 2000000) / 1e5 - 10, 4)::VARCHAR" for k in range(7)]
    values = [f"replace({value}, '.', ',')" if european else value for value in values]
    values[0] = f"CASE WHEN i % 50 > 0 THEN {values[0]} END"
    layout = "%d.%m.%Y %H:%M:%S" if european else "%Y-%m-%d %H:%M:%S"
    duckdb.execute("SET enable_progress_bar = false").execute(
        f"COPY (SELECT 'sensor' || (i * 100 // {rows}) AS device, "
        f"strftime(TIMESTAMP '2024-01-01' + to_seconds(i), '{layout}') AS time, "
        f"{', '.join(f'{value} AS x{k}' for k, value in enumerate(values))}, i AS counter, "
        f"['sit', 'lie', 'walk'][(hash(i) % 3)::INTEGER + 1] AS activity FROM range({rows}) AS t(i)) "
        f"TO {literal(str(path))} (DELIMITER '{';' if european else ','}')"
    )


def measure(reader: str, source: str, style: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB."""
    connection = duckdb.connect().execute("SET enable_progress_bar = false")
    options = ", delim = ';', decimal_separator = ','" if style == "european" else ""
    wall, cpu = time.perf_counter(), time.process_time()
    kept = []
    if reader == "fedtier, whole load":
        device = {} if Path(source).is_dir() else {"data.device": "device"}
        load_trial(resolve({"benchmark": {"data.source": source, "data.label": "activity", **device}}))
    for number, path in enumerate([] if reader == "fedtier, whole load" else find(source)):
        rows = f"SELECT * FROM read_csv({literal(str(path))}{options})"
        if reader == "fedtier, reading":
            kept.append(read(path, READING))
        elif reader == "DuckDB to arrays":
            kept.append(connection.execute(rows).fetchnumpy())
        else:
            connection.execute(f"CREATE TABLE t{number} AS {rows}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def compare(name: str, source: Path, style: str, repeats: int) -> None:
    for reader in READERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            wall, cpu, peak = min(pool.submit(measure, reader, str(source), style).result() for _ in range(repeats))
        print(f"| {name} | {reader} | {wall:.2f} | {cpu:.2f} | {peak:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 5_000_000])
    parser.add_argument("--files", type=int, default=300, help="number of small files, of 200 rows each")
    parser.add_argument("--style", choices=["plain", "european"], default="plain")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    print("| input | reader | seconds | CPU seconds | peak MiB |\n| --- | --- | --- | --- | --- |")
    with TemporaryDirectory() as scratch:
        for rows in arguments.rows:
            make(Path(scratch, "large.csv"), rows, arguments.style)
            compare(f"{rows:,} rows", Path(scratch, "large.csv"), arguments.style, arguments.repeats)
        if arguments.files:
            (folder := Path(scratch, "small")).mkdir()
            for number in range(arguments.files):
                make(folder / f"{number}.csv", 200, arguments.style)
            compare(f"{arguments.files} files", folder, arguments.style, arguments.repeats)


if __name__ == "__main__":
    main()
