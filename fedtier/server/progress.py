"""A run in a few words: the bar while it trains, and the summary at its end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedtier.common.aggregation.verdicts import suspicion
from fedtier.common.task.supervised import Metrics
from fedtier.common.text import printable
from fedtier.report.page import REPORT_FILE
from fedtier.server.folder import RunFolder, Totals
from fedtier.server.plan import Plan
from fedtier.server.rounds import Summary, Watcher

log = logging.getLogger(__name__)
MOST_SUSPECTS = 5


def _headline(metrics: Metrics) -> str:
    if "recall" in metrics and isinstance(metrics["recall"], dict):
        return f"accuracy {metrics['accuracy']:.1%}, balanced {metrics['balanced_accuracy']:.1%}"
    if list(metrics) == ["loss", "rmse", "mae", "r2"]:
        return f"RMSE {_figure(metrics['rmse'])}, R² {_figure(metrics['r2'])}"
    return ", ".join(f"{printable(name)} {_figure(value)}" for name, value in metrics.items())


def _figure(value: float | None) -> str:
    """JSON has no infinity, so a checkpoint gives None for it."""
    return "not finite" if value is None else f"{value:.4g}"


@contextmanager
def progress_bar(folder: RunFolder, plan: Plan, shown: bool = True) -> Iterator[Watcher]:
    """On standard error. Where that is no terminal, a line per round."""
    console, done, rounds = Console(stderr=True, quiet=not shown), folder.totals.rounds, plan.settings.server.rounds
    if done:
        log.info("%s has %d of %d rounds%s", folder.path, done, rounds, "; resuming" if done < rounds else " already")
    columns = (
        TextColumn("round"),
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def watch(totals: Totals, metrics: Metrics) -> None:
            text = f"{_headline(metrics)}, {decimal(sum(totals.bytes.values()))} sent"
            bar.update(task, completed=totals.rounds, description=text)
            if not console.is_terminal:
                console.out(f"round {totals.rounds}/{rounds}: {text}")

        yield watch


def _counts(verdicts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in sorted(verdicts.items()))


def _suspects(nodes: dict[str, Any]) -> str:
    """The nodes that were found at fault more often than not, each with its commonest fault."""
    lines = []
    for name, node in nodes.items():
        if found := suspicion(node["verdicts"]):
            lines.append(f"{name!r}, {found[1]} of {sum(node['verdicts'].values())} times {found[0]!r:.80}")
    more = [f"and {len(lines) - MOST_SUSPECTS} more, in summary.json"] if len(lines) > MOST_SUSPECTS else []
    return ("\n" + " " * 10).join(lines[:MOST_SUSPECTS] + more)


def describe(summary: Summary, out: Path) -> str:
    metrics, sent = summary["metrics"], {link: decimal(size) for link, size in summary["bytes"].items()}
    lines = {
        "test": _headline(metrics) + f", loss {_figure(metrics['loss'])}" * (not _headline(metrics).startswith("loss")),
        "public": f"{_headline(alone)}, from the public rows alone" if (alone := summary["public_only"]) else "",
        "trained": f"{summary['rounds']} rounds, {summary['parameters']:,} parameters, {summary['seconds']:.1f} s",
        "devices": f"{sent['device_up']} up, {sent['device_down']} down",
        "edges": f"{sent['edge_up']} up, {sent['edge_down']} down" if summary["bytes"]["edge_down"] else "",
        "updates": _counts(summary["verdicts"]),
        "of edges": _counts(summary["edge_verdicts"]),
        "suspect": _suspects(summary["nodes"]),
        "attack": f"succeeds on {metrics['attack_success']:.1%}" if "attack_success" in metrics else "",
        "missing": printable(", ".join(summary["missing"])),
        "unfit": summary.get("withheld", ""),
        "report": str(out / REPORT_FILE),
        "saved in": str(out),
    }
    return "\n".join(f"{label:<10}{text}" for label, text in lines.items() if text)
