"""A saved model applied to a user's file."""

import itertools
import logging
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from fedtier.common.errors import InputError
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of
from fedtier.common.runtime.threads import one_thread_per_operation
from fedtier.common.task.examples import Task
from fedtier.common.task.metrics import Metrics, evaluate
from fedtier.data.files import find, read, write_csv
from fedtier.data.reading import file_examples
from fedtier.data.schema.drift import warn_of_oddities
from fedtier.data.schema.encoding import inputs, misfits, reading_for
from fedtier.data.table import Table, key

log = logging.getLogger(__name__)


def outputs_for(model: Model, table: Table) -> Tensor:
    with one_thread_per_operation():  # as in a run, whose sums would differ with more
        return outputs_of(model, model.initial, inputs(table, model.task))


def predictions(outputs: Tensor, task: Task) -> np.ndarray:
    """Classes as the user spelt them, or amounts in the label's units."""
    if task.classes:
        return np.asarray(np.array(task.classes, object)[outputs.argmax(1).numpy()])
    return (task.centre + task.scale * outputs[:, 0].double()).numpy()


def log_shares(task: Task) -> Tensor:
    """What undoes the class weights, under which the model has learnt that all classes are equally common."""
    return torch.tensor(task.shares).log() if task.shares else torch.zeros(task.outputs)


def probabilities(outputs: Tensor, task: Task) -> np.ndarray:
    return (outputs + log_shares(task)).softmax(1).numpy()


def predict(model: Model, file: str, target: TextIO, *, with_probabilities: bool = False) -> None:
    task, paths = model.task, find(file)
    if with_probabilities and not task.classes:
        raise InputError("--probabilities needs classes, but this model predicts an amount. Leave it out.")
    if len(paths) > 1:
        raise InputError(f"{file} names {len(paths)} files. Give one file, or one folder of images.")
    reading = reading_for(task)
    table = read(paths[0], reading)
    if problems := misfits(table, task, labelled=False):
        raise InputError(*problems)
    warn_of_oddities(table, task.schema)
    outputs = outputs_for(model, table)
    added = {"prediction": predictions(outputs, task)}
    if with_probabilities:
        added |= zip((f"probability_{name}" for name in task.classes), probabilities(outputs, task).T, strict=True)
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
    rows = file_examples(file, model.task)
    if not len(rows):
        raise InputError(f"{file}: no row has a label that the model knows. Check column {model.task.schema.label!r}.")
    with one_thread_per_operation():
        return evaluate(model, model.initial, rows)
