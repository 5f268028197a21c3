"""A trial's rows as the files of a deployment, with the CONFIG for its server."""

import hashlib
import inspect
import itertools
import logging
import re
import shlex
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fedtier.common.config.importing import names_code
from fedtier.common.config.settings import BUILT_IN, Settings
from fedtier.common.errors import InputError
from fedtier.common.storage.files import writing
from fedtier.common.task.examples import Indices, Rows, joined
from fedtier.common.task.parts import in_memory
from fedtier.common.task.spec import TaskSpec
from fedtier.common.text import printable
from fedtier.common.unlogged import unlogged
from fedtier.data.files import arrays, find, read, write_parts
from fedtier.data.own import Cut, cut_source
from fedtier.data.reading import devices_in, reading_of
from fedtier.data.schema.notation import common_style
from fedtier.data.splits.cutting import groups
from fedtier.data.splits.devices import owner_columns
from fedtier.data.stacking import stack
from fedtier.data.table import key
from fedtier.data.trial import Trial, load_trial
from fedtier.onboarding.config_text import chosen, config_text, schedule, toml
from fedtier.onboarding.sharing import who_gets_what, with_fewest_public_rows, without_shared_rows

log = logging.getLogger(__name__)
CONFIG = "config.toml"
DEVICE_CONFIG = "device.toml"
NAMES = "names.toml"
DEVICES = "devices"
LONGEST_STEM = 54  # leaves room for a number in a node's 63 characters
# The server's name, and those of files that a folder of data is not searched for.
RESERVED = ("server", "readme", "license", "licence")
_CUTTING = ("data.split", "data.dirichlet", "data.labels")
_REMARKS = {
    "data.source": ["For `fedtier simulate` alone. The server never reads it: move each file to its device."],
    "data.public": ["The rows from which the schema is made. Under most presets, other nodes see some of them."],
    "data.test": ["The rows that the server scores the model on."],
    "data.values": ["The trial's categories. They are saved with the model, which every device gets."],
    "data.shares": ["How common each class was in the trial. Probabilities rest on it."],
    "topology.edges": ["The edges that the server waits for; 0 is flat."],
    "topology.devices": ["The devices that the server waits for."],
}


@dataclass(frozen=True)
class Files:
    """The files of a deployment. Their paths are relative to the folder that is made."""

    public: Path | None
    test: Path | None
    devices: dict[str, Path]  # by the trial's name of each. A file's stem is its node's name
    edges: dict[str, str]  # each node's name, by the trial's


def node_names(names: Iterable[str], fallback: str, taken: set[str]) -> Iterator[str]:
    """Names fit for a certificate and a file, and distinct even where case is ignored. They are added to `taken`."""
    for name in names:
        letters = unicodedata.normalize("NFKD", name)
        whole = re.sub(r"[^\w-]+", "-", letters.encode("ascii", "ignore").decode()).strip("-_")
        stem = whole or fallback
        if not whole or len(whole) > LONGEST_STEM or any(c.isalnum() and not c.isascii() for c in letters):
            # A digest stands for what is lost. Unlike a number, it stays the same when other devices come or go.
            digest = hashlib.sha256(letters.encode(errors="backslashreplace")).hexdigest()[:6]
            stem = f"{stem[: LONGEST_STEM - 7]}-{digest}"
        options = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        free = next(option for option in options if option.lower() not in taken)
        taken.add(free.lower())
        yield free


def _files(trial: Trial) -> Files:
    ending, taken = "csv" if trial.spec.schema.features else "npz", set(RESERVED)
    nodes = dict(zip(trial.devices, node_names(trial.devices, "device", taken), strict=True))
    edges = dict(zip(trial.edges, node_names(trial.edges, "edge", taken), strict=True))
    above = {name: edges[edge] for edge, members in trial.edges.items() for name in members}
    devices = {name: Path(DEVICES, above.get(name, ""), f"{node}.{ending}") for name, node in nodes.items()}
    # Windows must not span two devices, so each one's rows get a file in a folder.
    public, test = (Path(name if trial.spec.schema.has_windows else f"{name}.{ending}") for name in ("public", "test"))
    return Files(public if trial.pools.shared else None, test if trial.test else None, devices, edges)


def split(settings: Settings, start: TaskSpec | None, homes: Sequence[Path], out: Path, share_rows: bool) -> Files:
    """Nothing appears in `out` until all is written.

    `start` is an earlier run's task, and `homes` are the folders that the user's code has been imported from.
    """
    if settings.data.loader or settings.client.source:
        raise InputError(
            "split cuts up tables and images, but data.loader and client.source read files of their own. "
            "Give each device its file as --data, and the server data.public and data.test as paths."
        )
    _check_empty(out)
    if not share_rows and settings.data.source not in BUILT_IN:
        settings = without_shared_rows(settings)
    trial = load_trial(settings, start)
    modules, files = _own_code(homes) if _has_code(settings) else {}, _files(trial)
    values = _deployed(settings, trial, files)
    cut, shared = None, list[str]()
    known = trial.spec if start or isinstance(settings.data.public, str) else None
    if settings.data.source not in BUILT_IN:
        deployed = settings.with_topology(len(trial.edges), len(trial.devices))
        with unlogged():
            cut = with_fewest_public_rows(cut_source(settings, known), deployed)
        shared = who_gets_what(cut, deployed)
        values |= _column_settings(settings, trial.spec, cut)
    target = out.resolve()
    with writing(out):
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".split-", dir=target) as scratch:
            draft = Path(scratch)
            if cut:
                with unlogged():
                    _write_own(settings, trial.spec, cut, known, files, draft)
            else:
                _write_built_in(trial, files, draft)
            (draft / NAMES).write_text(_names_text(files, cut.owners.real if cut else {}), encoding="utf-8")
            for file, original in modules.items():
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, draft / file)
            heading = ["Written by `fedtier split`, for `fedtier server`. `fedtier simulate` runs it too."]
            (draft / CONFIG).write_text(config_text(heading, values, _remarks(files)), encoding="utf-8")
            if settings.privacy.is_on:
                (draft / DEVICE_CONFIG).write_text(_device_config(settings, values), encoding="utf-8")
            for made in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                made.rename(target / made.name)
    for sentence in shared:
        log.info("%s", sentence)
    return files


def _check_empty(out: Path) -> None:
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"--out {out} exists, and nothing is overwritten. Give a new or empty folder.")
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}. Choose a folder that can be written.") from None


def _device_config(settings: Settings, deployed: Mapping[str, object]) -> str:
    """A device's CONFIG: its privacy limit, the settings that say what a unit is, and the user's code."""
    given = {key: deployed.get(key) for key in ("data.label", "data.group", "data.window", "data.horizon")}
    given |= {key: deployed[key] for key in ("model.source", "data.task") if names_code(str(deployed.get(key)))}
    given |= {
        f"privacy.{key}": value for key, value in settings.privacy.model_dump(exclude={"answers", "clip"}).items()
    }
    heading = ["Written by `fedtier split`. Give it to every `fedtier client`: no parent can loosen its [privacy]."]
    return config_text(heading, given, {"privacy.epsilon": ["The most that this device spends, in all of its runs."]})


def _remarks(files: Files) -> dict[str, list[str]]:
    none = {
        "data.public": (files.public, "No row is shared. The schema is made from counts that the devices send."),
        "data.test": (files.test, "The devices score the model, on rows that they keep out of training."),
    }
    return _REMARKS | {key: [remark] for key, (file, remark) in none.items() if not file}


def _deployed(settings: Settings, trial: Trial, files: Files) -> dict[str, object]:
    spec = trial.spec
    values = {key: value for key, value in chosen(settings).items() if key not in _CUTTING}
    values |= schedule(settings, trial) | {
        "data.source": DEVICES,
        "data.public": files.public.name if files.public else 0,
        "data.test": files.test.name if files.test else 0,
        "data.label": spec.schema.label,
        "data.task": settings.data.task or ("classification" if spec.classes else "regression"),
        "topology.edges": len(trial.edges),
        "topology.devices": len(trial.devices),
    }
    values = common_style(spec.schema.notations) | values  # the parts are respelt, and no longer prove it
    if spec.integers and not files.public:  # the devices read their files before they have the model
        values["data.integers"] = "ids"
    if spec.shares and files.public:
        values["data.shares"] = dict(zip(spec.classes, spec.shares, strict=True))
    elif spec.classes and not spec.shares:
        values["data.balance"] = False
    return values


def _write_built_in(trial: Trial, files: Files, folder: Path) -> None:
    parts: Mapping[Path | None, Rows] = {
        files.public: joined(trial.pools.parts),
        files.test: trial.test,
        **{files.devices[name]: rows for name, rows in trial.devices.items()},
    }
    for file, rows in parts.items():
        if not file:
            continue
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        labels = np.array(trial.spec.classes)[rows.y.numpy()]
        arrays.write(folder / file, {"images": in_memory(rows).x.numpy(), trial.spec.schema.label: labels})


def _write_own(
    settings: Settings, spec: TaskSpec, cut: Cut, known: TaskSpec | None, files: Files, folder: Path
) -> None:
    data, shared = settings.data, dict[Path, Indices]()
    only = _servers_columns(settings, spec, cut)
    for source, file, rows in ((data.public, files.public, cut.public), (data.test, files.test, cut.test)):
        if file and isinstance(source, str):
            reading = reading_of(data, spec)
            tables = [read(path, reading) for path in find(source)]
            owners = devices_in(tables, stack(tables), spec.schema.timing.owners if spec.schema.timing else ())
            write_parts(tables, reading, _parts(folder / file, np.arange(len(owners)), owners), only)
        elif file:
            shared |= _parts(folder / file, rows, cut.owners.of_rows[rows])
    reading = reading_of(data, known)
    if shared:
        write_parts(cut.tables, reading, shared, only)
    write_parts(cut.tables, reading, {folder / files.devices[name]: rows for name, rows in cut.devices.items()})


def _parts(path: Path, rows: Indices, owners: Indices) -> dict[Path, Indices]:
    """One file, or a folder with a file for each owner."""
    if path.suffix:
        return {path: rows}
    parts = [rows[own] for own in groups(owners, 1) if len(own)]
    return {path / f"{number:0{len(str(len(parts)))}}.csv": part for number, part in enumerate(parts)}


def _servers_columns(settings: Settings, spec: TaskSpec, cut: Cut) -> set[str]:
    """Keys of the columns that the model uses, and of those that tell `compare` the site of a test row."""
    owners = {key(name) for name in owner_columns(cut.whole, settings.data) if name} - set(map(key, settings.data.drop))
    if timing := spec.schema.timing:
        owners |= {key(name) for name in (timing.column, *timing.owners) if name}
    device, site = owner_columns(cut.whole, settings.data)
    for column, names in ((device, cut.owners.names), (site, cut.owners.sites)):
        if column and names[0] in cut.owners.real:  # people's names stay out of the server's files
            owners.discard(key(column))
    return {key(spec.schema.label), *(key(feature.name) for feature in spec.schema.features), *owners}


def _column_settings(settings: Settings, spec: TaskSpec, cut: Cut) -> dict[str, object]:
    """The settings with which the server finds the trial's columns and categories in the few rows that it gets."""
    data, only = cut.data, _servers_columns(settings, spec, cut)
    names = {name: column.name for table in cut.tables for name, column in table.columns.items()}
    unshared = [spelt for name, spelt in names.items() if any(name not in table.columns for table in cut.tables)]
    unshared = [name for name in unshared if key(name) != key(spec.schema.label)]  # which anomalies can do without
    categories = [name for name in data.categories if key(name) in only]
    fixed = {key(name) for name in categories} - set(map(key, data.values))
    values: dict[str, Sequence[object]]
    values = {f.name: list(f.categories) for f in spec.schema.features if f.categories and key(f.name) not in fixed}
    values.pop(spec.schema.label, None)
    if not len(cut.public) or settings.model.start or data.schema:
        values = {name: listed for name, listed in values.items() if key(name) in map(key, data.values)}
    values |= {name: listed for name, listed in data.values.items() if key(name) == key(spec.schema.label)}
    drop = list(dict.fromkeys([*data.drop, *unshared]))
    found = {"data.drop": drop or None, "data.categories": categories or None, "data.values": values or None}
    # The server must not look for a repeated id or a time anew, in the few rows that it has.
    return found | {
        "data.group": data.group or "" if len(cut.public) else data.group,
        "data.time": data.time if data.time or len(cut.public) else settings.data.time,
        "data.classes": data.classes or None,
    }


def _names_text(files: Files, real: Mapping[str, str]) -> str:
    tables = {"edges": files.edges, "devices": {name: file.stem for name, file in files.devices.items()}}
    lines = ["# Each node's name, and its name in the data. No node needs this file."]
    for table, nodes in tables.items():  # line by line, for tomlkit takes quadratic time to build a table
        lines += ["", f"[{table}]"]
        lines += [f"{toml(node)} = {toml(printable(real.get(name, name)))}" for name, node in nodes.items()]
    return "\n".join(lines) + "\n"


def _has_code(settings: Settings) -> bool:
    named = (settings.model.source, settings.data.task, settings.server.strategy, settings.edge.strategy)
    return any(map(names_code, named))


def _own_code(homes: Sequence[Path]) -> dict[Path, Path]:
    """The modules that have been imported from these folders, by their paths in them."""
    stems = [Path(*name.split(".")) for name in list(sys.modules) if name.partition(".")[0] != "fedtier"]
    imported = {vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)}
    files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
    return {file: home / file for home in homes for file in files if str(home / file) in imported}


def next_steps(settings: Settings, files: Files, out: Path) -> Iterator[str]:
    """The commands to run next, as the lines of a shell script."""

    def command(*words: object) -> str:
        # A path that starts with a dash would be taken for a flag.
        return shlex.join(["fedtier", *(str(w.absolute() if isinstance(w, Path) else w) for w in words)])

    fleet, nodes, first = out / "fleet", out / "nodes", next(iter(files.devices.values()))
    yield f"# {NAMES} says which node is which device or site of the data."
    yield "# Enrol the nodes. Between machines, add --server-host, and --host for each edge."
    where: list[object] = ["--out", nodes]
    if settings.privacy.group > 1:
        yield "# Secure sums need the signing key to stay away from the machines of the server and the edges."
        where += ["--signing-key", out / "signing.pem"]
    if files.edges:
        yield command("enrol", fleet, *files.edges.values(), "--role", "edge", *where)
    yield command("enrol", fleet, *(file.stem for file in files.devices.values()), "--role", "client", *where)
    yield "# Then start the server and every node, each on its own machine, such as:"
    own = [out / CONFIG] if _has_code(settings) else []
    starts = [command("server", out / CONFIG, "--fleet", fleet, "--out", out / "run", "--listen", "HOST:PORT")]
    if files.edges:
        state = nodes / first.parent.name
        starts.append(command("edge", *own, "--state", state, "--listen", "HOST:PORT", "--server", "HOST:PORT"))
    own = [out / DEVICE_CONFIG] if settings.privacy.is_on else own
    starts.append(command("client", *own, "--state", nodes / first.stem, "--edge", "HOST:PORT", "--data", out / first))
    yield from ("#   " + line.replace("\n", "\n# ") for line in starts)
