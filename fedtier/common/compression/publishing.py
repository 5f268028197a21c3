"""A parent's side of compression: what it hands down of a round's step, and what it still owes."""

from fedtier.common.aggregation.steps import State
from fedtier.common.compression.top_k import Rate, compress
from fedtier.common.compression.update import Update, applied, difference
from fedtier.common.model.layout import Layout


def owed(before: State, after: State) -> Update:
    """A round's step, with what earlier rounds left out."""
    step = difference(after.weights, before.weights)
    return step if before.residual is None else Update(step.values.add_(before.residual), None, step.buffers)


def published(before: State, after: State, layout: Layout, rate: Rate) -> tuple[State, bytes]:
    """Compress a round's step for the way down. The aggregator goes on from the very weights that its children get."""
    step = owed(before, after)
    ((encoded, change),) = compress([step], layout, rate)
    return State(applied(before.weights, change), after.velocity, change.add_to(step.values, -1.0)), encoded
