"""A trial's rows as the files of a deployment, with the CONFIG for its server."""

import inspect
import itertools
import re
import shlex
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedtier.common.errors import InputError
from fedtier.common.examples import Examples, Task, joined
from fedtier.common.files import writing
from fedtier.common.saved import Code
from fedtier.common.settings import BUILT_IN, Settings
from fedtier.data.files import arrays, find, read, write_parts
from fedtier.data.own import cut_source
from fedtier.data.reading import reading_of
from fedtier.data.trial import Trial, load_trial
from fedtier.use.config_text import chosen, config_text, schedule
from fedtier.use.quiet import quietly

CONFIG = "config.toml"
DEVICES = "devices"
LONGEST_STEM = 54  # leaves room for a number in a node's 63 characters
# The server's name, and those of files that a folder of data is not searched for.
RESERVED = ("server", "readme", "license", "licence")
_CUTTING = ("data.split", "data.dirichlet", "data.labels")
_REMARKS = {
    "data.source": ["For `fedtier simulate` alone. The server never reads it: move each file to its device."],
    "data.public": ["The rows from which the schema is made. Edges and devices get to see some of them."],
    "data.test": ["The rows that the server scores the model on."],
    "data.shares": ["How common each class was in the trial. Probabilities rest on it."],
    "topology.edges": ["The edges that the server waits for; 0 is flat."],
    "topology.devices": ["The devices that the server waits for."],
}


@dataclass(frozen=True)
class Files:
    """Relative to the folder that is made."""

    public: Path
    test: Path
    devices: dict[str, Path]  # by the trial's name of each. A file's stem is its node's name
    edges: list[str]


def node_names(names: Iterable[str], fallback: str, taken: set[str]) -> Iterator[str]:
    """Fit for a certificate and for a file, and distinct even where case is ignored. They are added to `taken`."""
    for name in names:
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^\w-]+", "-", plain).strip("-_")[:LONGEST_STEM] or fallback
        options = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        free = next(option for option in options if option.lower() not in taken)
        taken.add(free.lower())
        yield free


def _files(trial: Trial) -> Files:
    ending, taken = "csv" if trial.task.schema.features else "npz", set(RESERVED)
    nodes = dict(zip(trial.devices, node_names(trial.devices, "device", taken), strict=True))
    edges = list(node_names(trial.edges, "edge", taken))
    above = {name: edge for edge, members in zip(edges, trial.edges.values(), strict=True) for name in members}
    devices = {name: Path(DEVICES, above.get(name, ""), f"{node}.{ending}") for name, node in nodes.items()}
    return Files(Path(f"public.{ending}"), Path(f"test.{ending}"), devices, edges)


def split(settings: Settings, start: Task | None, code: Code | None, out: Path) -> Files:
    """`start` is an earlier run's task, and `code` is imported. Nothing appears in `out` until all is written."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} exists, and nothing is overwritten. Give a new or empty folder.")
    trial = load_trial(settings, start)
    if not len(trial.pools.shared):
        raise InputError("data.public gives no rows, but a server makes its schema from them. Raise it.")
    modules, files = _own_code(code) if code else {}, _files(trial)
    values = _deployed(settings, trial, files)
    target = out.resolve()
    with writing(out):
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".split-", dir=target) as scratch:
            draft = Path(scratch)
            if settings.data.source in BUILT_IN:
                _write_built_in(trial, files, draft)
            elif unshared := _write_own(settings, trial.task, start, files, draft):
                values["data.drop"] = list(dict.fromkeys([*settings.data.drop, *unshared]))
            for file, original in modules.items():
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, draft / file)
            heading = ["Written by `fedtier split`, for `fedtier server`. `fedtier simulate` runs it too."]
            (draft / CONFIG).write_text(config_text(heading, values, _REMARKS), encoding="utf-8")
            for made in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                made.rename(target / made.name)
    return files


def _deployed(settings: Settings, trial: Trial, files: Files) -> dict[str, object]:
    """The schedule is written out because a server that sees no device's rows could not work it out."""
    task = trial.task
    values = {key: value for key, value in chosen(settings).items() if key not in _CUTTING}
    values |= schedule(settings, trial) | {
        "data.source": DEVICES,
        "data.public": files.public.name,
        "data.test": files.test.name,
        "data.label": task.schema.label,
        "data.task": "classification" if task.classes else "regression",
        "topology.edges": len(trial.edges),
        "topology.devices": len(trial.devices),
    }
    if task.shares:
        values["data.shares"] = dict(zip(task.classes, task.shares, strict=True))
    elif task.classes:
        values["data.balance"] = False
    return values


def _write_built_in(trial: Trial, files: Files, folder: Path) -> None:
    parts: Mapping[Path, Examples] = {
        files.public: joined(trial.pools.parts),
        files.test: trial.test,
        **{files.devices[name]: rows for name, rows in trial.devices.items()},
    }
    for file, rows in parts.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        labels = np.array(trial.task.classes)[rows.y.numpy()]
        arrays.write(folder / file, {"images": rows.x.numpy(), trial.task.schema.label: labels})


def _write_own(settings: Settings, task: Task, start: Task | None, files: Files, folder: Path) -> list[str]:
    """Returns the columns that only some of the source's files have, which the trial has left out."""
    data = settings.data
    with quietly():
        known = task if start or isinstance(data.public, str) else None
        cut = cut_source(settings, known)
        parts = {folder / files.devices[name]: rows for name, rows in cut.devices.items()}
        for source, file, rows in ((data.public, files.public, cut.public), (data.test, files.test, cut.test)):
            if isinstance(source, str):
                reading = reading_of(data, task)
                tables = [read(path, reading) for path in find(source)]
                write_parts(tables, reading, {folder / file: np.arange(sum(table.rows for table in tables))})
            else:
                parts[folder / file] = rows
        write_parts(cut.tables, reading_of(data, known), parts)
    names = {name: column.name for table in cut.tables for name, column in table.columns.items()}
    return [spelt for name, spelt in names.items() if any(name not in table.columns for table in cut.tables)]


def _own_code(code: Code) -> dict[Path, Path]:
    """The modules that have been imported from the model's folder, by their paths in it."""
    stems = [Path(*name.split(".")) for name in list(sys.modules) if name.partition(".")[0] != "fedtier"]
    imported = {vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)}
    files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
    return {file: Path(code.folder, file) for file in files if str(Path(code.folder, file)) in imported}


def next_steps(settings: Settings, files: Files, out: Path) -> Iterator[str]:
    """A shell script."""

    def command(*words: object) -> str:
        # A path that starts with a dash would be taken for a flag.
        return shlex.join(["fedtier", *(str(w.absolute() if isinstance(w, Path) else w) for w in words)])

    fleet, nodes, first = out / "fleet", out / "nodes", next(iter(files.devices.values()))
    yield "# Enrol the nodes. Between machines, add --server-host, and --host for each edge."
    if files.edges:
        yield command("enrol", fleet, *files.edges, "--role", "edge", "--out", nodes)
    yield command("enrol", fleet, *(file.stem for file in files.devices.values()), "--role", "client", "--out", nodes)
    yield "# Then start the server and every node, each on its own machine, such as:"
    own = [out / CONFIG] if ":" in settings.model.source else []
    starts = [command("server", out / CONFIG, "--fleet", fleet, "--out", out / "run", "--listen", "HOST:PORT")]
    if files.edges:
        state = nodes / first.parent.name
        starts.append(command("edge", *own, "--state", state, "--listen", "HOST:PORT", "--server", "HOST:PORT"))
    starts.append(command("client", *own, "--state", nodes / first.stem, "--edge", "HOST:PORT", "--data", out / first))
    yield from ("#   " + line.replace("\n", "\n# ") for line in starts)
