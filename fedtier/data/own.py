"""The user's own `data.source`, cut up for a trial."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError
from fedtier.common.runtime.threads import each, one_thread_per_operation
from fedtier.common.task.description import Description, added
from fedtier.common.task.examples import ArrayRows, Indices
from fedtier.common.task.sampling import are_amounts
from fedtier.common.task.spec import TaskSpec
from fedtier.common.text import first_few
from fedtier.data.admission import admit, with_fitting_files
from fedtier.data.describing import describe, describe_labels
from fedtier.data.encoded import Encoded
from fedtier.data.files import find, read
from fedtier.data.integers import with_integers
from fedtier.data.reading import check_names, reading_of
from fedtier.data.schema.drift import oddities
from fedtier.data.schema.encoding import check_no_class_is_lost, class_keys, labels, warn_of_twins
from fedtier.data.schema.fleet import spec_of_fleet
from fedtier.data.schema.inference import infer_spec, label_name, raw_labels
from fedtier.data.schema.inputs import cells_of
from fedtier.data.schema.levels import levels_of
from fedtier.data.schema.personal import widespread
from fedtier.data.splits.chronology import ordered, periods, public_blocks, warn_of_time, with_time
from fedtier.data.splits.cutting import TEST_SHARE, held_out, public_rows
from fedtier.data.splits.devices import Owners, owners_of
from fedtier.data.splits.partition import made_up
from fedtier.data.splits.subjects import group_numbers, warn_of_guess, with_group
from fedtier.data.stacking import groups, stack, take
from fedtier.data.table import Table, key
from fedtier.data.timing import Pace, as_known, check_span, fleet_pace, reach, timing_of, with_timing
from fedtier.data.unlabelled import blinded, with_label, with_normal_class
from fedtier.data.windows import times_of

if TYPE_CHECKING:
    from fedtier.common.model.architectures import Factory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cut:
    """Row numbers into `whole`. No row is in two places."""

    tables: list[Table]
    whole: Table  # `tables` end to end
    spec: TaskSpec
    y: np.ndarray  # of every row
    usable: npt.NDArray[np.bool_]  # whether a row has a label that the task knows
    test: Indices  # none if `data.test` is a path
    public: Indices  # none if `data.public` is a path
    devices: dict[str, Indices]
    sites: list[str] | None  # of each device; None if the partition is made up
    owners: Owners  # with the devices that have no row to train on
    data: Data  # with the group that was found, if the settings name none
    group: Indices | None  # of every row
    fleet: Description | None = None  # what the devices tell of their rows, if the schema was made from that


def cut_source(settings: Settings, known: TaskSpec | None, own: "Factory | None" = None) -> Cut:
    """`known` is the task, if an earlier run or public files have settled it. `own` makes the user's model."""
    data = (settings if known else with_integers(settings, own)).data
    cut = with_fitting_files(data, known, lambda tables: _cut(tables, settings, known))
    warn_of_guess(settings.data, cut.data)
    if not (known and known.schema.timing):
        warn_of_time(settings.data, cut.data)
    if data.site:
        warn_of_twins(data.site, dict.fromkeys(map(cut.owners.in_data, cut.owners.sites)))
    if cut.owners.real:
        log.warning(
            "the data seems to name devices or sites after people, so those nodes are numbered in the order of their "
            "names. `fedtier split` lists them in names.toml. To keep the names, set data.redact = false",
            # Other warnings name their files, also those that stay out. The run's page must not.
            extra={"_people": {*cut.owners.real.values(), *(p.name for p in find(str(data.source)))}},
        )
    return cut


@dataclass(frozen=True)
class _Source:
    """The source's rows before they are cut. The arrays have an entry for every row of `whole`."""

    whole: Table
    settings: Settings  # with the group and the time that were found
    owners: Owners
    group: Indices | None
    raw: np.ndarray  # the labels before any schema
    labelled: npt.NDArray[np.bool_]

    def groups_of(self, rows: Indices) -> Indices | None:
        return None if self.group is None else self.group[rows]

    def pace_of(self, rows: Indices) -> Pace:
        by_device = groups(self.owners.of_rows[rows], 1) if self.settings.data.has_windows else []
        return fleet_pace(self.whole, self.settings.data, [rows[own] for own in by_device])


def _cut(tables: list[Table], settings: Settings, known: TaskSpec | None) -> Cut:
    data, whole = settings.data, stack(tables)
    with_labels = stack([with_label(table, label_name(data)) for table in tables]) if data.finds_anomalies else whole
    is_labelled = any(key(label_name(data)) in table.columns for table in tables)
    check_names(with_labels if is_labelled else whole, data, whole=True)
    source = _source_of(blinded(whole, data), tables, settings, with_normal_class(data, with_labels), known)
    whole, data, owners = source.whole, source.settings.data, source.owners

    test, rest = _test_rows(source, _in_time(source))
    pace = Pace() if known else source.pace_of(rest)
    timing = known.schema.timing if known else timing_of(data, pace)
    check_span(whole, data)
    span = reach(timing) if timing and timing.lags else None
    taken = _public_rows(source, rest, span)
    public, left = rest[taken], np.delete(rest, taken)

    spec, fleet = known, None
    if not spec and (len(public) or data.released or settings.privacy.is_on):
        spec = _inferred(source, public, test, rest, pace)
    elif not spec:
        shares = _divided(source, left, span, np.ones(whole.rows, bool))[0]
        fleet = added(describe(take(whole, own), data) for own in shares.values())
        check_no_class_is_lost(take(whole, left), spec := spec_of_fleet(fleet, data))
    admit(tables, spec := spec.kept_apart(bool(settings.privacy.epsilon)))

    y, usable = labels(with_labels, spec, "data.source")
    can_train = usable.copy()
    if span is not None:
        can_train[left] = np.isin(left, _window_ends(Encoded.of(whole, spec, y, usable, owners.of_rows), left))
    devices, sites = _divided(source, left, span, can_train)
    if not devices:
        raise InputError("data.source: no device has a row with a label that the model knows. Check data.label.")
    return Cut(tables, whole, spec, y, usable, test, public, devices, sites, owners, data, source.group, fleet)


def _source_of(whole: Table, tables: list[Table], settings: Settings, data: Data, known: TaskSpec | None) -> _Source:
    owners = owners_of(whole, tables, data)
    found, rows = raw_labels(whole, data, known)
    raw, labelled = np.zeros(whole.rows, found.dtype), np.zeros(whole.rows, bool)
    raw[rows], labelled[rows] = found, True
    data = with_time(with_group(as_known(data, known), whole, owners.of_rows), whole, owners.of_rows)
    return _Source(whole, settings.model_copy(update={"data": data}), owners, group_numbers(whole, data), raw, labelled)


def _test_rows(source: _Source, rows: Indices) -> tuple[Indices, Indices]:
    """Divide `rows` into the test rows and those that may be trained on."""
    data, owners, group = source.settings.data, source.owners, source.groups_of(rows)
    tested = np.zeros(len(rows), bool)
    if not isinstance(data.test, str) and data.has_test:
        share, times = data.test or TEST_SHARE, times_of(source.whole, data.time)[rows] if data.time else None
        tested = held_out(source.raw[rows], owners.of_rows[rows], owners.sites, share, source.settings, group, times)
        if group is not None and (tested.all() or not tested.any()):
            raise _too_few(data, group, "test")
    if tested.all():
        raise InputError(f"data.test leaves none of the {len(rows)} labelled rows to train on. Lower the share.")
    kept = ~tested
    if group is not None and data.split == "time":  # a group that reaches past the cut-off is not trained on
        kept &= ~np.isin(group, group[tested])
        if 2 * kept.sum() < (~tested).sum():
            raise InputError(
                f'data.group: most values of {data.group!r} lie on both sides of the cut-off of data.split = "time". '
                'Set data.group = "" to test on the same subjects later, or split by "devices" or "rows".'
            )
    return rows[tested], rows[kept]


def _public_rows(source: _Source, rest: Indices, span: int | None) -> Indices:
    """The public rows' places in `rest`. `span` is the reach of a window, if there are any."""
    settings, data, raw = source.settings, source.settings.data, source.raw[rest]
    if isinstance(data.public, str):
        return np.empty(0, np.int64)
    if span is not None:
        return public_blocks(raw, source.labelled[rest], source.owners.of_rows[rest], span, settings)
    taken = public_rows(raw, settings, source.groups_of(rest))
    needed = 0 if data.public == 0 else 1 if are_amounts(raw) or data.finds_anomalies else 2  # labels
    if source.group is not None and len(np.unique(raw[taken])) < min(needed, len(np.unique(raw))):
        raise _too_few(data, source.group[source.labelled], "public")
    return taken


def _inferred(source: _Source, public: Indices, test: Indices, rest: Indices, pace: Pace) -> TaskSpec:
    """The task that the server's rows show. `pace` is that of `rest`, which has all rows outside the test."""
    whole, data, private = source.whole, source.settings.data, source.settings.privacy.is_on

    def usual(name: str) -> set[str]:
        column = replace(whole, columns={name: whole.columns[key(name)]}, tensor=None)
        return widespread(take(column, rest).columns[name], source.owners.of_rows[rest])

    if private:  # only the server's rows may shape the schema
        if not len(seen := public if len(public) else test):
            raise no_schema(source.settings)
        pace = source.pace_of(seen)
    elif len(seen := public):  # a server that has only these rows must find the same cycles
        pace = replace(pace, days=fleet_pace(whole, data, [public]).days) if data.has_windows else pace
    else:  # release 0.1 let the devices' rows stand in for public ones
        seen = rest[:: max(1, len(rest) // 100_000)]
    basis = take(whole, seen[source.labelled[seen]])
    return with_timing(infer_spec(basis, data, are_amounts(source.raw), None if private else usual), data, pace)


def _window_ends(encoded: Encoded, rows: Indices) -> Indices:
    _, ends = encoded.part(rows, training=False)
    if not len(ends):
        raise InputError(
            "no row has a label at data.horizon after it. Shorten that, or make it fit the time between rows."
        )
    return ends


def _divided(
    source: _Source, rows: Indices, span: int | None, usable: npt.NDArray[np.bool_]
) -> tuple[dict[str, Indices], list[str] | None]:
    """Each device's rows, and the devices' sites unless the partition is made up."""
    if source.owners.known:
        return _own_devices(rows, usable, source.owners, source.settings)
    if span is None:
        shares = made_up(source.raw[rows], source.settings, source.groups_of(rows))
    else:
        shares = periods(len(rows), span, source.settings)
    return {name: rows[share] for name, share in shares.items() if usable[rows[share]].any()}, None


def _in_time(source: _Source) -> Indices:
    """The labelled rows, by device and time if they have an order. Windows also need the rows that have no label."""
    whole, data, labelled = source.whole, source.settings.data, source.labelled
    if not (data.time or data.has_windows):
        return np.flatnonzero(labelled)
    rows = ordered(whole, data, source.owners.of_rows)
    rows = rows if data.has_windows else rows[labelled[rows]]
    if data.time and (absent := np.isnan(times_of(whole, data.time)[rows])).any():
        if not data.has_windows:  # under windows, the encoder warns of them
            log.warning("skipped %d rows without a time, such as %s", absent.sum(), whole.place(int(rows[absent][0])))
        rows = rows[~absent]
    return rows


def description_of(cut: Cut, settings: Data) -> Description:
    """Return the description that the devices would send to a deployed server."""
    keys, subjects = class_keys(cut.spec), cut.group if settings.group else None
    shares = (rows[cut.usable[rows]] for rows in cut.devices.values())
    return cut.fleet or added(
        describe_labels(cut.y[rows], keys, None if subjects is None else subjects[rows]) for rows in shares
    )


def no_schema(settings: Settings) -> InputError:
    if settings.privacy.is_on:
        return InputError(
            "nothing gives a schema, as devices do not describe their rows under [privacy]. "
            "Give labelled rows that may be shared as data.public or data.test, or set data.schema."
        )
    return InputError("nothing gives a schema. Set data.schema, or data.public to a file of labelled rows.")


def _too_few(data: Data, group: Indices, setting: str) -> InputError:
    return InputError(
        f"data.group: the {len(np.unique(group))} values of {data.group!r} are too few to spare whole ones for the "
        f"{setting} rows, as each class needs three. Give data.{setting} as a path, or set data.group to a finer "
        'column, or to "" for none.'
    )


def _own_devices(
    rows: Indices, usable: npt.NDArray[np.bool_], owners: Owners, settings: Settings
) -> tuple[dict[str, Indices], list[str]]:
    """Return the rows of each device that has something to train on, and those devices' sites."""
    if idle := [f"data.{name}" for name in ("dirichlet", "labels") if getattr(settings.data, name)]:
        raise InputError(f"{idle[0]} makes up a partition, but the data has devices of its own. Remove it.")
    shares = [rows[share] for share in groups(owners.of_rows[rows], len(owners.names))]
    kept = [number for number, share in enumerate(shares) if usable[share].any()]
    if not usable.all():
        labelled = np.bincount(owners.of_rows[usable], minlength=len(owners.names))
        if unlabelled := [name for name, count in zip(owners.names, labelled, strict=True) if not count]:
            log.warning(
                "no row has a label that the model knows, so these stay out: %s", first_few([*map(repr, unlabelled)])
            )
    if kept and settings.topology.devices not in (None, len(kept)):
        raise InputError(
            f"topology.devices = {settings.topology.devices}, but the data has {len(kept)}. Remove the setting."
        )
    return {owners.names[number]: shares[number] for number in kept}, [owners.sites[number] for number in kept]


def warn_of_shared_groups(cut: Cut) -> None:
    """Warn of groups that are also in the public or test files. The user chose those, so no row is moved."""
    name = key(cut.data.group or "")
    for setting, source in cut.data.paths().items() if name else ():
        if setting != "source":
            tables = (read(path, reading_of(cut.data, cut.spec)) for path in find(source))
            theirs = {v for table in tables if name in table.columns for v in levels_of(table.columns[name]).keys}
            if both := theirs.intersection(levels_of(cut.whole.columns[name]).keys):
                log.warning(
                    "%d values of %r are in both data.%s and data.source, so the metrics may flatter. Keep them apart",
                    len(both), cut.data.group, setting,
                )  # fmt: skip


def encode_cut(cut: Cut) -> tuple[ArrayRows, ArrayRows, dict[str, ArrayRows], Indices]:
    """Return the test rows, the public rows, each device's rows, and the test rows' positions in the table."""
    schema, odd = cut.spec.schema, dict[tuple[str, str], list[str]]()
    cells = cells_of(cut.whole, schema)
    for name, rows in cut.devices.items() if cut.sites else ():
        for column, what, _ in oddities(cells, schema, rows):
            odd.setdefault((column, what), []).append(name)
    for (column, what), names in odd.items():
        log.warning("column %r %s on %s", column, what, first_few([*map(repr, names)]))
    encoded = Encoded.of(cut.whole, cut.spec, cut.y, cut.usable, cut.owners.of_rows, cut.group)
    encoded.warn_of_times()
    with one_thread_per_operation():
        test, tested = encoded.part(cut.test, training=False)
        public, *devices = each(lambda rows: encoded.part(rows, training=True)[0], [cut.public, *cut.devices.values()])
    return test, public, {name: rows for name, rows in zip(cut.devices, devices, strict=True) if len(rows)}, tested
