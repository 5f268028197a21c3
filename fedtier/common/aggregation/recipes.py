"""The steps of a round at an edge and at the server, in their order, as the settings choose them."""

from fedtier.common.aggregation.averaging import (
    FineTune,
    KeepBest,
    KeepFinite,
    Mean,
    Momentum,
    RunningAverage,
    Shrink,
    WeighByBoundedExamples,
    WeighByExamples,
)
from fedtier.common.aggregation.local_statistics import EstimateStatistics
from fedtier.common.aggregation.noisy import ScreenNoisy
from fedtier.common.aggregation.publishing import Publish
from fedtier.common.aggregation.screening import Screen
from fedtier.common.aggregation.selection import Select
from fedtier.common.aggregation.sharpening import Sharpen
from fedtier.common.aggregation.steps import Step
from fedtier.common.aggregation.unlearning import Unlearn
from fedtier.common.compression.top_k import Rate
from fedtier.common.config.settings import Settings
from fedtier.common.task.examples import Rows


def _chosen(*steps: Step | None) -> list[Step]:
    return [step for step in steps if step is not None]


def _screen(settings: Settings, combine: Step | None) -> Step:
    return ScreenNoisy() if settings.privacy.epsilon else Screen(weighed=not combine)


def edge_steps(settings: Settings, shared: Rows, way_down: Rate | None, combine: Step | None) -> list[Step]:
    """`combine` takes the place of the mean."""
    edge = settings.edge
    return _chosen(
        WeighByExamples() if edge.weighting == "examples" else None,
        _screen(settings, combine) if edge.screen else None,
        WeighByBoundedExamples() if edge.weighting == "bounded" else None,
        combine or Mean(edge.gain),
        FineTune(shared, edge.steps, checked=edge.screen) if edge.steps else None,
        KeepFinite(),
        Publish(way_down) if way_down else None,
    )


def server_steps(settings: Settings, shared: Rows, way_down: Rate | None, combine: Step | None) -> list[Step]:
    """In a flat topology the server also does the edge's part."""
    server, edge, flat = settings.server, settings.edge, not settings.topology.edges
    restart = server.keep in ("auto", "harmless")
    return _chosen(
        WeighByExamples() if server.weighting == "examples" else None,
        _screen(settings, combine) if server.screen else None,
        WeighByBoundedExamples() if server.weighting == "bounded" else None,
        Select(server.keep) if server.keep != "all" else None,
        combine or Mean(edge.gain if flat else 1.0),
        FineTune(shared, edge.steps, checked=server.screen) if flat and edge.steps and not combine else None,
        Momentum(server.momentum, server.nesterov, restart) if server.momentum else None,
        Shrink() if server.shrink else None,
        EstimateStatistics(shared) if settings.client.local else None,
        KeepFinite(),
        Publish(way_down) if way_down else None,
        RunningAverage() if server.averaging else None,
        KeepBest() if server.best else None,
        Sharpen(shared) if server.shrink else None,
        Unlearn(shared) if server.unlearn else None,
    )
