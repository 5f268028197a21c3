"""A device's rows as the counts that it tells the fleet. Nothing in them rests on fewer than five rows or subjects."""

from collections.abc import Sequence

import numpy as np

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError, MalformedError, UnfitError
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.task.description import LONGEST_TEXT, MOST_ENTRIES, MOST_TEXTS, WEIGHT, Cohort, Description, Tally
from fedtier.common.task.examples import Indices
from fedtier.common.task.schema import DAY
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.sums import FEWEST_ROWS
from fedtier.data.excerpts import Excerpts, excerpts_of
from fedtier.data.reading import check_names, fitting, no_usable_rows, reading_of
from fedtier.data.schema.encoding import class_keys, column_misfits, label_values
from fedtier.data.schema.fleet import ARRAY, LEVEL, channel_key
from fedtier.data.schema.grid import CELLS, histogram, shared
from fedtier.data.schema.inference import (
    MOST_CATEGORIES,
    channels_of,
    has_categories,
    is_identifier,
    label_name,
    unused_columns,
)
from fedtier.data.schema.levels import levels_of
from fedtier.data.schema.notation import STYLES
from fedtier.data.schema.outliers import IN_INPUTS, IN_LABELS, outliers
from fedtier.data.schema.personal import why_personal
from fedtier.data.splits.chronology import time_column, timed_rows, with_time
from fedtier.data.splits.subjects import group_numbers, with_group
from fedtier.data.stacking import take
from fedtier.data.streaming import Stream
from fedtier.data.table import Column, Floats, Table, key
from fedtier.data.timing import as_known, check_span, pace_of
from fedtier.data.unlabelled import blinded

LONGEST_LEVEL = LONGEST_TEXT - len(LEVEL)
FEW_NUMBERS = 10  # a column with no more may be one of categories on another device
CHANNEL_VALUES = 100_000  # that are looked at
Named = tuple[dict[str, int], dict[str, str], int]


def describe_files(
    source: str, settings: Data, known: TaskSpec | None = None, lengths: dict[str, int] | None = None
) -> Description:
    """Describe a device's `--data`. Only an UnfitError's text may leave the device, as others can quote cells.

    `lengths` is filled with the rows of each table, by its path.
    """
    return _describe_files(source, settings, known, lengths, as_known(settings, known).time)


def _describe_files(
    source: str, settings: Data, known: TaskSpec | None, lengths: dict[str, int] | None, time: str | None
) -> Description:
    """Rows that lack a value in the column `time` are left out, as they are in training."""
    reading = reading_of(settings, known, growing=True)
    stream = Stream(source, reading, known=bool(known))

    def checked(piece: Table) -> Table:
        piece = blinded(piece, named)
        if not known:
            _check_label(piece, settings)
        return timed_rows(fitting([piece], known) if known else piece, time)

    named = settings.model_copy(update={"label": known.schema.label}) if known else settings
    found = stream.fold(lambda pieces: excerpts_of(map(checked, pieces), named))
    if lengths is not None:
        lengths.update(stream.lengths)
    table = found.even
    check_names(table, settings.model_copy(update={"categories": [], "values": {}}) if known else settings, whole=False)
    if not known and settings.has_windows and table.rows:
        check_span(table, with_time(settings, table))
    if settings.group and key(settings.group) not in table.columns:
        raise UnfitError(f"its rows lack the column {settings.group!r} of data.group. Add it.")
    if not (description := _describe_known(found, settings, known) if known else _describe(found, settings)).devices:
        raise no_usable_rows(f"--data {source}", known, anomalies=settings.finds_anomalies, time=time or "")
    likely = time_column(table, settings) if time is None and not known else None
    if likely and not likely.present.all() and (time := with_time(settings, found.latest).time):
        return _describe_files(source, settings, known, lengths, time)
    return description


def describe(table: Table, settings: Data) -> Description:
    """Describe one device's labelled rows."""
    _check_label(table := blinded(table, settings), settings)
    return _describe(excerpts_of([table], settings), settings)


def _check_label(table: Table, settings: Data) -> None:
    label = table.columns.get(key(label_name(settings)))
    if label and settings.kind == "regression" and (problems := list(column_misfits(table, label, "number"))):
        raise InputError(*problems)


def _describe_known(found: Excerpts, settings: Data, known: TaskSpec) -> Description:
    """Describe only the number of rows and their classes, as the schema is already known."""
    table = found.labelled
    y, usable = label_values(table, known)  # rows without a usable label are warned of when they are read to train
    rows, subjects = np.flatnonzero(usable), group_numbers(table, settings)
    return describe_labels(
        y[rows], class_keys(known), None if subjects is None else subjects[rows], found.weights[rows]
    )


def _describe(found: Excerpts, settings: Data) -> Description:
    label = found.even.columns[key(label_name(settings))]
    if not len(rows := np.flatnonzero(label.present)):
        return Description()
    of_time = _time(found.latest, with_time(settings, found.latest))
    table = found.even if len(rows) == found.even.rows else take(found.even, rows)
    total = round(found.weights[found.labelled.columns[key(label.name)].present].sum())
    label, guessed = table.columns[key(label.name)], with_group(settings, table)
    subjects, unused, ids = group_numbers(table, guessed), unused_columns(settings), unused_columns(guessed)
    names = [] if table.tensor is not None else sorted(table.columns.keys() - unused)
    cells = min(CELLS, max(4, MOST_ENTRIES // (4 * len(names) + 4)))
    columns = {name: _column(table.columns[name], subjects, settings, name in ids, cells) for name in names}
    columns |= {} if table.tensor is None else _array(table.tensor, subjects)
    columns[key(label.name)], classes = _label(label, subjects, settings, _classes(found, guessed), total)
    columns[key(label.name)].votes.update({question: {answer: 1} for question, answer in of_time.items()})
    description = Description(_sized(total, classes), columns)
    try:
        description.check()
    except MalformedError:
        raise UnfitError(
            "its rows have too many columns, or too long a name, to be described. Set data.drop, or data.schema."
        ) from None
    return description


def _time(table: Table, settings: Data) -> dict[str, str]:
    """The column that orders the rows and, for windows, their pace."""
    answers = {"time": settings.time} if settings.time else {}
    if settings.has_windows and (pace := pace_of(table, settings, np.arange(table.rows))):
        answers |= {what: repr(getattr(pace, what)) for what in ("step", "gap", "days", "change")}
        answers |= {"dated": ""} if pace.dated else {}
    return answers


def describe_labels(
    y: Array, classes: Sequence[str], subjects: Indices | None = None, weights: Floats | None = None
) -> Description:
    """Count the labels of a known task, such as that of a `data.loader`. `classes` are its `class_keys`."""
    rows = _counts(to_numpy(y), subjects, len(classes), weights)[: len(classes)] if classes else np.empty(0)
    named = {classes[i]: int(rows[i]) for i in np.flatnonzero(rows).tolist() if len(classes[i]) <= LONGEST_LEVEL}
    return Description(_sized(len(y) if weights is None else round(weights.sum()), named) if len(y) else {})


def _counts(codes: np.ndarray, subjects: Indices | None, count: int, weights: Floats | None) -> np.ndarray:
    """Count the rows of each code as `shared` does, but with each row counting as its weight."""
    rows = shared(codes, subjects, count)
    if weights is None:
        return rows
    return np.where(rows, np.bincount(codes[codes >= 0], weights[codes >= 0], count).round().astype(np.int64), 0)


def _sized(rows: int, classes: dict[str, int]) -> dict[int, Cohort]:
    """Round the counts. Otherwise the total less the common classes would reveal the count of a rare class."""

    def rounded(count: int) -> int:
        return max(1, FEWEST_ROWS * round(count / FEWEST_ROWS))

    return {rounded(rows): Cohort(1, {name: rounded(n) for name, n in classes.items()}, dict.fromkeys(classes, 1))}


def _enough(rows: np.ndarray, subjects: Indices | None) -> bool:
    """Whether five rows, or five subjects, are in this mask."""
    return bool(shared(rows - 1, subjects, 1)[0])


def _tally(cells: dict[float, int], rows: dict[str, int], total: int, answers: dict[str, str]) -> Tally:
    if cells:
        answers = answers | {"first cell": repr(min(cells)), "last cell": repr(max(cells))}
    texts = {text: weight for text, count in rows.items() if (weight := count * WEIGHT // total)}
    return Tally(cells, texts, {question: {answer: 1} for question, answer in answers.items()})


def _cells(numbers: np.ndarray, subjects: Indices | None, share: float, cells: int) -> dict[float, int]:
    usual = np.isfinite(numbers) & ~outliers(numbers, share)
    return histogram(numbers[usual], None if subjects is None else subjects[usual], cells)


def _levels(column: Column, subjects: Indices | None, most: int, weights: Floats | None = None) -> Named:
    """The rows and the spellings of the commonest levels that may be named, and how many levels there are."""
    found = levels_of(column)
    rows = _counts(found.codes, subjects, len(found.keys), weights)
    told = [i for i in np.argsort(-rows, kind="stable")[:most] if rows[i]]
    told = [i for i in told if max(len(found.keys[i]), len(found.spellings[i])) <= LONGEST_LEVEL]
    spellings = {LEVEL + found.keys[i]: found.spellings[i] for i in told}
    return {found.keys[i]: int(rows[i]) for i in told}, spellings, len(found.keys)


def _notation(column: Column, named: dict[str, int]) -> dict[str, str]:
    """Report how a column is written. A word such as NA is a cell's text, so only a `named` one is reported."""
    answers = {"name": column.name} | ({"unclear": ""} if column.doubt else {})
    for question in (*STYLES, "unusual"):
        if found := sorted(value for what, value in column.shown if what == question):
            answers[question] = " ".join(found)
    if words := sorted(word for what, word in column.shown if what == "names" and key(word) in named):
        answers["names"] = " ".join(words)
    return answers


def _column(column: Column, subjects: Indices | None, settings: Data, is_id: bool, cells: int) -> Tally:
    numbers, present = column.numbers, column.present
    listed = key(column.name) in map(key, settings.categorical)
    kind: str = "category" if listed or has_categories(column) else column.time or "number"
    if not listed and (is_id or is_identifier(column)):
        kind = "id"
    elif kind == "category" and not listed and why_personal(column.name, column.texts):
        kind = "personal"
    few = kind == "number" and len(np.unique(numbers[present])) <= FEW_NUMBERS
    rows, spellings, _ = _levels(column, subjects, MOST_CATEGORIES) if few or kind == "category" else ({}, {}, 0)
    answers = _notation(column, rows) | dict.fromkeys(spellings, "")
    if _enough(present, subjects):
        answers["kind"] = "few numbers" if few else kind
    if _enough(~present, subjects):
        answers["gaps"] = ""
    if column.time and _enough(numbers % DAY > 0, subjects):
        answers["times of day"] = ""
    found = _cells(numbers, subjects, IN_INPUTS, cells) if kind not in ("id", "personal") and not column.doubt else {}
    return _tally({} if listed else found, rows, max(1, int(present.sum())), answers)


def _classes(found: Excerpts, settings: Data) -> Named:
    if settings.kind == "regression":
        return {}, {}, 0
    label = found.labelled.columns[key(label_name(settings))]
    return _levels(label, group_numbers(found.labelled, settings), MOST_TEXTS, found.weights)


def _label(
    column: Column, subjects: Indices | None, settings: Data, classes: Named, total: int
) -> tuple[Tally, dict[str, int]]:
    """Tally the label both as classes and as amounts, unless the settings say which. Also count each class's rows."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    rows, spellings, count = classes
    answers = _notation(column, rows) | spellings
    if _enough(column.present, subjects):
        amounts = count > 20 or _enough(column.numbers % 1 > 0, subjects)
        answers["kind"] = "category" if 2 * len(numbers) < len(column.numbers) else "number" if amounts else "whole"
    cells = {}
    if settings.kind != "classification" and not column.doubt:
        cells = _cells(column.numbers, subjects, IN_LABELS, CELLS)
    return _tally(cells, rows, total, answers), rows


def _array(tensor: np.ndarray, subjects: Indices | None) -> dict[str, Tally]:
    tensor = tensor[:, None] if tensor.ndim == 3 and tensor.dtype != np.int64 else tensor
    whose = np.arange(len(tensor)) if subjects is None else subjects
    answers = {"form": " ".join(map(str, [tensor.dtype, *tensor.shape[1:]]))}
    tallies = {}
    if tensor.dtype == np.uint8:
        peaks = tensor.reshape(len(tensor), -1).max(1)
        # A power of two, so that pixels from 0 to 16 are not taken for a dark image.
        if reached := [bits for bits in range(9) if _enough(peaks > 2**bits // 2, whose)]:
            answers["white"] = str(min(255, 2 ** max(reached)))
    elif tensor.dtype != np.int64:
        step = max(1, min(tensor[0].size * len(tensor) // CHANNEL_VALUES, len(tensor) // 100))
        for number, channel in enumerate(channels_of(tensor[::step])[1]):
            cells = _cells(channel.astype(np.float64).ravel(), whose[::step].repeat(channel[0].size), IN_INPUTS, CELLS)
            tallies[channel_key(number)] = _tally(cells, {}, 1, {})
    return tallies | {ARRAY: _tally({}, {}, 1, answers)}
