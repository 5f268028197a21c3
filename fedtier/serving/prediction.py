"""A saved model applied to a user's file."""

import itertools
import logging
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from fedtier.common.errors import InputError
from fedtier.common.model.metrics import evaluate
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import Metrics
from fedtier.data.files import find, read, write_csv
from fedtier.data.reading import file_examples
from fedtier.data.schema.drift import warn_of_oddities
from fedtier.data.schema.encoding import inputs, misfits, reading_for
from fedtier.data.table import Table, key

log = logging.getLogger(__name__)


def outputs_for(model: Model, table: Table) -> Tensor:
    with one_thread_per_operation():  # as in a run, whose sums would differ with more
        return outputs_of(model, model.initial, inputs(table, model.spec))


def predictions(outputs: Tensor, spec: TaskSpec) -> np.ndarray:
    """Classes as the user spelt them, or amounts in the label's units."""
    if spec.classes:
        return np.asarray(np.array(spec.classes, object)[outputs.argmax(1).numpy()])
    return (spec.centre + spec.scale * outputs[:, 0].double()).numpy()


def log_shares(spec: TaskSpec) -> Tensor:
    """What undoes the class weights, under which the model has learnt that all classes are equally common."""
    return torch.tensor(spec.shares).log() if spec.shares else torch.zeros(spec.outputs)


def probabilities(outputs: Tensor, spec: TaskSpec) -> np.ndarray:
    return (outputs + log_shares(spec)).softmax(1).numpy()


def predict(model: Model, file: str, target: TextIO, *, with_probabilities: bool = False) -> None:
    spec, paths = model.spec, find(file)
    if with_probabilities and not spec.classes:
        raise InputError("--probabilities needs classes, but this model predicts an amount. Leave it out.")
    if len(paths) > 1:
        raise InputError(f"{file} names {len(paths)} files. Give one file, or one folder of images.")
    reading = reading_for(spec)
    table = read(paths[0], reading)
    if problems := misfits(table, spec, labelled=False):
        raise InputError(*problems)
    warn_of_oddities(table, spec.schema)
    outputs = outputs_for(model, table)
    added = {"prediction": predictions(outputs, spec)}
    if with_probabilities:
        added |= zip((f"probability_{name}" for name in spec.classes), probabilities(outputs, spec).T, strict=True)
    taken, columns = set(table.columns), {}
    for name, values in added.items():
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        free = next(option for option in itertools.chain([name], numbered) if key(option) not in taken)
        if free != name:
            log.warning("%s has a column %r already, which is kept. The new one is %r", table.path, name, free)
        taken.add(key(free))
        columns[free] = values
    write_csv(target, table, reading, columns)


def score(model: Model, file: str) -> Metrics:
    rows = file_examples(file, model.spec)
    if not len(rows):
        raise InputError(f"{file}: no row has a label that the model knows. Check column {model.spec.schema.label!r}.")
    with one_thread_per_operation():
        return evaluate(model, model.initial, rows)
