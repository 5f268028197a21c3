"""Time and memory of reading a sensor log, against DuckDB alone.

python benchmarks/loading.py [--rows 5000000] [--files 300] [--style plain|european]

Each reading runs in a process of its own. DuckDB alone either fills a table of its own, or NumPy arrays.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from fedtier.data.files import find, read
from fedtier.data.files.sql import literal
from fedtier.data.table import Reading

READING = Reading(spelt=frozenset({"device", "activity"}), label="activity")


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


def measure(reader: str, source: str, style: str) -> str:
    connection = duckdb.connect().execute("SET enable_progress_bar = false")
    options = ", delim = ';', decimal_separator = ','" if style == "european" else ""
    wall, cpu = time.perf_counter(), time.process_time()
    kept = []
    for number, path in enumerate(find(source)):
        rows = f"SELECT * FROM read_csv({literal(str(path))}{options})"
        if reader == "fedtier":
            kept.append(read(path, READING))
        elif reader == "DuckDB to arrays":
            kept.append(connection.execute(rows).fetchnumpy())
        else:
            connection.execute(f"CREATE TABLE t{number} AS {rows}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.perf_counter() - wall:.2f} | {time.process_time() - cpu:.2f} | {peak:.0f}"


def compare(name: str, source: Path, style: str) -> None:
    for reader in ("DuckDB to a table", "DuckDB to arrays", "fedtier"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"| {name} | {reader} | {pool.submit(measure, reader, str(source), style).result()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 5_000_000])
    parser.add_argument("--files", type=int, default=300, help="number of small files, of 200 rows each")
    parser.add_argument("--style", choices=["plain", "european"], default="plain")
    arguments = parser.parse_args()
    print("| input | reader | seconds | CPU seconds | peak MiB |\n| --- | --- | --- | --- | --- |")
    with TemporaryDirectory() as scratch:
        for rows in arguments.rows:
            make(Path(scratch, "large.csv"), rows, arguments.style)
            compare(f"{rows:,} rows", Path(scratch, "large.csv"), arguments.style)
        if arguments.files:
            (folder := Path(scratch, "small")).mkdir()
            for number in range(arguments.files):
                make(folder / f"{number}.csv", 200, arguments.style)
            compare(f"{arguments.files} files", folder, arguments.style)


if __name__ == "__main__":
    main()
