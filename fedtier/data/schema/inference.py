"""From the public rows and the settings to the task: what the label is, and what each other column is."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Literal

import msgspec
import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.common.task.examples import Indices
from fedtier.common.task.schema import DAY, Feature, Scaling, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import FEWEST_ROWS
from fedtier.data.files.tables.spelling import PADDED, TRUTH
from fedtier.data.schema.encoding import class_keys, column_misfits, warn_of_twins
from fedtier.data.schema.levels import level, levels_of, loosely
from fedtier.data.schema.notation import stated, to_save
from fedtier.data.schema.outliers import IN_INPUTS, IN_LABELS, outliers
from fedtier.data.schema.personal import counts_of, why_personal
from fedtier.data.table import Column, Table, key
from fedtier.data.unlabelled import normal_levels

log = logging.getLogger(__name__)

MOST_CATEGORIES = 100  # of a column; rarer ones count as unseen
MOST_CLASSES = 10_000
MOST_CHANNELS = 16
YEAR = 365.2425 * DAY
_ID = re.compile(r"(?i:^(|row|index|idx|no\.?|nr\.?|#|unnamed.*|column\d+|uuid)$|(^|[\W_])id$|^id[\W_])|[a-z]I[dD]$")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?\D{1,6}")
TO_USE = "(list it in data.categories to use it)"
# Gives the values of a column that are common in the whole fleet. Only a trial can know them.
Usual = Callable[[str], set[str]]


def label_name(settings: Data) -> str:
    return settings.label or "label"


def task_kind(label: Column, settings: Data) -> Literal["classification", "regression"]:
    if settings.kind:
        return settings.kind
    numeric = ~np.isnan(label.numbers)
    values = np.unique(label.numbers[numeric][:100_000])
    if 2 * numeric.sum() < label.present.sum() or len(values) <= 2:
        return "classification"
    whole = bool((values == values.round()).all())
    if whole and len(values) <= 20:
        return "classification"
    # Up to a few hundred whole numbers counted from 0 or 1 may be either classes or amounts.
    counted = whole and values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values) and len(values) <= 200
    coded = whole and not label.released and any(map(PADDED, label.texts))  # such as 0042
    if counted or coded or (not whole and len(values) <= 5):
        remedy = 'Set data.task to "classification" or "regression".'
        if settings.task:  # which names the user's own task
            remedy = "Under a task of your own, list classes in data.classes, or read amounts with a data.loader."
        raise InputError(
            f"data.label: the {len(values)} values of {label.name!r} could be classes or amounts. {remedy}"
        )
    return "regression"


def raw_labels(table: Table, settings: Data, start: TaskSpec | None) -> tuple[np.ndarray, Indices]:
    """The labels before any schema, for cutting class-wise, and the rows that have one."""
    column = table.columns[key(label_name(settings))]
    if start.classes or start.anomaly if start else task_kind(column, settings) == "classification":
        codes = levels_of(column).codes
        rows = np.flatnonzero(codes >= 0)
        y: np.ndarray = codes[rows].astype(np.int64)
    else:
        rows = np.flatnonzero(~np.isnan(column.numbers))
        y = column.numbers[rows]
    if not len(rows):
        problems = list(column_misfits(table, column, "number"))
        raise InputError(
            *problems or [f"{table.path}: no row has a label in column {column.name!r}. Check data.label."]
        )
    return y, rows


def is_identifier(column: Column) -> bool:
    """Whether the column names rows. A model would learn them by heart, and nothing from them."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    if column.time:
        return False
    if (texts := column.codes[column.codes >= 0]).size > numbers.size:
        return texts.size >= 10 and len(np.unique(texts)) > 0.8 * texts.size
    spread = len(np.unique(numbers)) > max(5, 0.8 * numbers.size)
    return bool(_ID.search(column.name)) and spread and bool((numbers == numbers.round()).all())


def _categories(column: Column, listed: bool, usual: Usual | None) -> tuple[str, ...] | str:
    """Return the values that may be in the schema, or the reason why none may. No message quotes the others."""
    counts = counts_of(column)
    if not listed:
        if reason := why_personal(column.name, column.texts):
            return f"it {reason} {TO_USE}"
        if sum(map(bool, map(_WITH_UNIT.fullmatch, counts))) > 10:
            log.warning("column %r is taken as categories. If it holds amounts, remove their unit", column.name)
        rare = {value for value, rows in counts.items() if rows < FEWEST_ROWS}
        rare -= usual(column.name) if rare and usual else set()
        if 2 * sum(counts[value] for value in rare) > counts.total():
            return f"most of its values are in fewer than {FEWEST_ROWS} public rows, as names and notes are {TO_USE}"
        if rare:
            log.warning(
                "column %r: %d of its %d values are left out, as each is in fewer than %d public rows and may point to "
                "a person (list the column in data.categories to use them)",
                column.name, len(rare), len(counts), FEWEST_ROWS,
            )  # fmt: skip
        counts = Counter({value: rows for value, rows in counts.items() if value not in rare})
    commonest = dict(counts.most_common(MOST_CATEGORIES))
    return tuple(value for value in counts if value in commonest)


def _widened(low: float, high: float) -> tuple[float, float]:
    """Round the range outwards, by up to a tenth. Its exact ends are single rows' values, which no schema may hold."""
    if not 0 < high - low < math.inf:
        return low, high
    power = math.floor(math.log10(high - low))
    step = Decimal(max(n for n in (1, 2, 5) if n == 1 or n * 10.0**power <= high - low)).scaleb(power - 1)
    return float(math.floor(Decimal(repr(low)) / step) * step), float(math.ceil(Decimal(repr(high)) / step) * step)


def _usual_numbers(column: Column, share: float) -> np.ndarray:
    """Return the column's numbers without missing values and outliers."""
    numbers: np.ndarray = column.numbers[~np.isnan(column.numbers)]
    if column.released or not (far := outliers(numbers, share)).any():
        return numbers
    log.warning(
        "column %r: %d of its %d public values lie far from all others, and do not count for its scale. Correct them "
        "if they are slips, or list a code for no value in data.missing", column.name, far.sum(), len(far),
    )  # fmt: skip
    return np.compress(~far, numbers)


def has_categories(column: Column) -> bool:
    """Whether it has texts, flags or codes such as 0042 beside 042, and not many numbers beside them."""
    spelt = column.codes >= 0
    texts = np.unique(column.codes[column.is_text]).size
    if not spelt.any() or (numbers := np.unique(column.numbers[~np.isnan(column.numbers)]).size) > max(10, texts):
        return False
    return bool(texts or TRUTH.keys() & set(map(key, column.texts))) or len(levels_of(column).keys) > numbers


def listed_feature(name: str, settings: Data, gaps: bool) -> Feature | None:
    """Return the feature of a column that is listed in `data.values`, and None for any other."""
    given = [level(str(v)) for column, values in settings.values.items() if key(column) == key(name) for v in values]
    return Feature(name, "category", categories=tuple(dict.fromkeys(given)), gaps=gaps) if given else None


def number_feature(
    name: str,
    kind: Literal["number", "date", "clock"],
    centre: float,
    spread: float,
    low: float,
    high: float,
    *,
    timed: bool,
    gaps: bool,
    exact: bool = False,
) -> Feature:
    """`timed`: not all values are at midnight. Unless `exact`, the range is widened to round numbers."""
    first, last = (low, high) if exact else _widened(low, high)
    # The floor keeps a rare value, such as one 1 among hundreds of 0s, from becoming a huge input.
    scale = max(spread, last / 8 - first / 8) if high > low else max(abs(centre), 1.0)
    cycles = {DAY: timed, 7 * DAY: high - low > 14 * DAY, YEAR: high - low > YEAR} if kind != "number" else {}
    periods = tuple(period for period, seen in cycles.items() if seen)
    return Feature(name, kind, centre, scale, first, last, (), periods, gaps)


def feature_of(column: Column, settings: Data, usual: Usual | None = None) -> Feature | str:
    """Return the column's feature, or the reason why it is left out."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    present = column.present
    gaps, listed = not present.all(), key(column.name) in map(key, settings.categories)
    if given := listed_feature(column.name, settings, gaps):
        return given
    if not present.any():
        return "it is missing in every public row"
    if not listed and is_identifier(column):
        return f"it looks like an id {TO_USE}"
    if listed or has_categories(column):
        found = _categories(column, listed or not settings.redact, usual)
        if not (listed or settings.redact) and (
            why_personal(column.name, column.texts) or min(counts_of(column).values()) < FEWEST_ROWS
        ):
            log.warning(
                "column %r has rare values, names or free text. They stand in the model's file, as this run has "
                "data.redact = false or began before that setting. A new run leaves them out by default", column.name,
            )  # fmt: skip
        return found if isinstance(found, str) else Feature(column.name, "category", categories=found, gaps=gaps)
    if (
        settings.redact
        and gaps
        and len(numbers) < FEWEST_ROWS
        and len(np.unique(numbers)) <= 2
        and len(present) >= 4 * FEWEST_ROWS
    ):
        return f"only {len(numbers)} public rows have a value, which its mean and scale would give away"
    numbers = _usual_numbers(column, IN_INPUTS)
    moments = float(numbers.mean()), float(numbers.std()), float(numbers.min()), float(numbers.max())
    timed, exact = bool((numbers % DAY).any()), not settings.redact
    return number_feature(column.name, column.time or "number", *moments, timed=timed, gaps=gaps, exact=exact)


def class_names(
    settings: Data, found: Callable[[], tuple[Sequence[str], Sequence[str]]]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """`TaskSpec.classes` and `Schema.levels`: those of `data.classes`, or else the keys and spellings `found`."""
    given = {level(str(name)): str(name).strip() for name in settings.classes}
    if settings.classes and (len(given) < max(2, len(settings.classes)) or "" in given):
        raise InputError("data.classes must list two classes or more, each once. Correct it.")
    keys, classes = (list(given), list(given.values())) if given else found()
    return tuple(classes), () if list(keys) == list(map(loosely, classes)) else tuple(keys)


def schema_of(
    columns: Sequence[Column],
    features: tuple[Feature, ...],
    scaling: Scaling | None,
    levels: tuple[str, ...],
    settings: Data,
    *,
    fleet_classes: bool = False,
) -> Schema:
    """`columns` are the label's and then the features'."""
    spelling, notations = (settings.missing_spellings(), settings.dates, settings.decimal), to_save(columns, settings)
    return Schema(columns[0].name, features, scaling, *spelling, levels, settings.header, notations, fleet_classes)


def infer_spec(public: Table, settings: Data, regression: bool, usual: Usual | None = None) -> TaskSpec:
    """`public` has only rows with a label. The classes' shares are left to the caller, who may know better."""
    label = public.columns[key(label_name(settings))]
    classes: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    centre, scale = 0.0, 1.0
    if settings.finds_anomalies:
        levels = normal_levels(settings)
    elif regression:
        amounts = _usual_numbers(label, IN_LABELS)
        centre, scale = float(amounts.mean()), float(amounts.std()) or 1.0
    else:
        found = levels_of(label)
        classes, levels = class_names(settings, lambda: (found.keys, found.spellings))
        warn_of_twins(label.name, classes)
    if not regression and not settings.finds_anomalies and not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"data.label: {label.name!r} has {len(classes)} classes in the public rows, not 2 to {MOST_CLASSES:,}. "
            "Check the column and data.task, give more public rows, or set data.classes."
        )
    features = _features(public, settings, usual) if public.tensor is None else ()
    shape, pixel_max, scaling = (sum(feature.width for feature in features),), None, None
    if (tensor := public.tensor) is not None and public.has_ids:
        shape = tensor.shape[1:]
    elif tensor is not None:
        tensor = tensor[:, None] if tensor.ndim == 3 else tensor  # one channel, as `cnn` wants it
        shape = tensor.shape[1:]
        if tensor.dtype == np.uint8:
            pixel_max = max(1, int(tensor.max()))
        else:
            scaling = _scaling(tensor, settings)
    columns = [label, *(public.columns[key(feature.name)] for feature in features)]
    schema = schema_of(columns, features, scaling, levels, settings)
    return TaskSpec(
        shape,
        classes,
        pixel_max,
        public.has_ids,
        schema=schema,
        centre=centre,
        scale=scale,
        anomaly=settings.finds_anomalies,
    )


def taken_over(start: TaskSpec, settings: Data) -> TaskSpec:
    """Adapt an earlier run's task to the new files' spelling, since devices and `predict` read by the task alone."""
    schema, problems = start.schema, []
    origin = "model.start" if settings.schema is None else "data.schema"
    kind = "anomaly" if start.anomaly else "classification" if start.classes else "regression"
    wanted = "anomaly" if settings.finds_anomalies else settings.kind
    if key(label_name(settings)) != key(schema.label):
        problems.append(f"{origin} predicts {schema.label!r}, not {label_name(settings)!r}. Set data.label to it.")
    if wanted not in (None, kind):
        problems.append(f"{origin} was trained for {kind}, not {wanted}. Remove it, or data.task.")
    elif start.anomaly and not wanted:
        problems.append(f'{origin} was trained for anomalies. Set data.task = "anomaly".')
    if settings.classes and start.anomaly:
        schema = msgspec.structs.replace(schema, levels=normal_levels(settings))
    elif settings.classes and {level(str(name)) for name in settings.classes} != set(class_keys(start)):
        problems.append(f"{origin} has other classes than data.classes. Remove one.")
    if settings.integers not in (None, taken := "ids" if start.integers or start.raw_bytes else "amounts"):
        problems.append(f"{origin} takes {taken}, not {settings.integers}. Remove it, or data.integers.")
    dropped = set(map(key, settings.drop))
    if needed := [repr(feature.name) for feature in schema.features if key(feature.name) in dropped]:
        problems.append(f"{origin} needs the columns {', '.join(needed):.200}. Take them out of data.drop.")
    if problems:
        raise InputError(*problems)
    listed = set(map(key, settings.categorical))
    for feature in schema.features:
        if key(feature.name) not in listed and (reason := why_personal(feature.name, feature.categories)):
            log.warning(
                "%s: column %r %s, and its values pass into the new model. Train without %s to be rid of them",
                origin, feature.name, reason, origin,
            )  # fmt: skip
    schema = msgspec.structs.replace(
        schema,
        fleet_classes=False,
        missing=tuple(dict.fromkeys(schema.missing + settings.missing_spellings())),
        dates=settings.dates or schema.dates,
        decimal=settings.decimal or schema.decimal,
        header=settings.header,
        notations=tuple(stated(settings, schema.notations).items()),
    )
    return msgspec.structs.replace(start, schema=schema, unlabelled_public=False)


def unused_columns(settings: Data) -> set[str]:
    """Return the keys of the columns that the settings drop or give another role than that of a feature."""
    roles = label_name(settings), settings.device, settings.site, settings.group, *settings.drop
    return {key(name) for name in (*roles, settings.time if settings.has_windows else None) if name is not None}


def _features(public: Table, settings: Data, usual: Usual | None) -> tuple[Feature, ...]:
    others = unused_columns(settings)
    features = []
    for name in sorted(public.columns.keys() - others):  # sorted: no file's order of columns matters
        found = feature_of(public.columns[name], settings, usual)
        if isinstance(found, Feature):
            features.append(found)
            warn_of_twins(found.name, found.categories)
        else:
            log.warning("column %r is left out: %s", public.columns[name].name, found)
    if not features and not settings.horizon:
        raise InputError(f"{public.path}: no column is left to learn from. Check data.drop and the file.")
    return tuple(features)


def channels_of(tensor: np.ndarray) -> tuple[int, Sequence[np.ndarray]]:
    """The axis of one input that has the channels, and a view of each. It is the shortest axis, if that is short."""
    sizes = [size if size > 1 else np.inf for size in tensor.shape[1:]]
    axis = int(np.argmin(sizes))
    return axis, [tensor] if sizes[axis] > MOST_CHANNELS else list(np.moveaxis(tensor, axis + 1, 0))


def _scaling(tensor: np.ndarray, settings: Data) -> Scaling:
    values = tensor.astype(np.float64)
    axis, by_channel = channels_of(values)
    over = tuple(i for i in range(tensor.ndim) if i != axis + 1 or len(by_channel) == 1)
    for number, channel in enumerate(() if settings.released else by_channel):
        if (far := outliers(channel)).any():
            log.warning(
                "channel %d of the array: %d public values lie far from all others, and do not count for its scale",
                number, far.sum(),
            )  # fmt: skip
            channel[far] = np.nan
    usual = np.ma.masked_invalid(values)
    centre, scale = (np.ma.filled(np.ma.atleast_1d(stat(axis=over)), 0) for stat in (usual.mean, usual.std))
    return Scaling(axis, tuple(centre.tolist()), tuple(np.where(scale > 0, scale, 1.0).tolist()))
