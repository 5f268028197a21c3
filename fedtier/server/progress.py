"""A run in a few words: the bar while it trains, and the summary at its end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedtier.common.aggregation.verdicts import suspicion
from fedtier.common.storage.details import DETAILS_FILE, Details
from fedtier.common.task.supervised import Metrics
from fedtier.common.text import printable
from fedtier.report.files import read
from fedtier.report.measures import LOSS, MEASURES, alarms, headline, listed, of_fleet
from fedtier.report.page import REPORT_FILE
from fedtier.report.units import number, size, tallied
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Plan
from fedtier.server.results import Summary
from fedtier.server.rounds import Watcher
from fedtier.server.totals import NodeSummary, Totals

log = logging.getLogger(__name__)
MOST_SUSPECTS = 5


@contextmanager
def progress_bar(folder: RunFolder, plan: Plan, shown: bool = True) -> Iterator[Watcher]:
    """Show a bar on standard error or, where that is no terminal, a line per round."""
    console, done, rounds = Console(stderr=True, quiet=not shown), folder.totals.rounds, plan.settings.server.rounds
    if done:
        log.info("%s has %d of %d rounds%s", folder.path, done, rounds, "; resuming" if done < rounds else " already")
    columns = (
        TextColumn("round"),
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def watch(totals: Totals, metrics: Metrics) -> None:
            text = f"{headline(metrics, MEASURES[folder.details.measure])}, {size(sum(totals.bytes.values()))} sent"
            bar.update(task, completed=totals.rounds, description=text)
            if not console.is_terminal:
                console.out(f"round {totals.rounds}/{rounds}: {text}")

        yield watch


def _suspects(nodes: dict[str, NodeSummary]) -> str:
    """The nodes that were found at fault more often than not, each with its commonest fault."""
    lines = []
    for name, node in nodes.items():
        if found := suspicion(node["verdicts"]):
            lines.append(f"{name!r}, {found[1]} of {sum(node['verdicts'].values())} times {found[0]!r:.80}")
    more = [f"and {len(lines) - MOST_SUSPECTS} more, in summary.json"] if len(lines) > MOST_SUSPECTS else []
    return ("\n" + " " * 10).join(lines[:MOST_SUSPECTS] + more)


def describe(summary: Summary, out: Path) -> str:
    metrics, sent = summary["metrics"], {link: size(count) for link, count in summary["bytes"].items()}
    details = read(out / DETAILS_FILE, Details) or Details()
    measure, alone = MEASURES[details.measure], summary["public_only"]
    built_in, unchanged = measure is not LOSS, summary.get("persistence")

    unlike = " and with no threshold" * ("threshold" in summary and "accuracy" in metrics)

    def scored(found: Metrics) -> str:
        loss = f", loss {number(LOSS.of(found))}" * (built_in and measure.key in found)
        return headline(of_fleet(found), measure) + loss if found else ""

    lines = {
        "test": "" if details.by_devices else scored(metrics),
        "held out": scored(summary.get("device_metrics", {})),
        "personal": scored(summary.get("personal_metrics", {})),
        "baseline": f"{headline(unchanged, measure)}, by persistence (the last known value)" if unchanged else "",
        "public": f"{headline(alone, measure)}, from the public rows alone{unlike}" if alone else "",
        "alarms": alarms(summary.get("threshold"), metrics),
        "clients": listed(summary.get("client_metrics", {})),
        "privacy": printable(details.privacy.sentence()) if details.privacy else "",
        "trained": f"{summary['rounds']} rounds, {summary['parameters']:,} parameters, {summary['seconds']:.1f} s",
        "devices": f"{sent['device_up']} up, {sent['device_down']} down",
        "edges": f"{sent['edge_up']} up, {sent['edge_down']} down" if summary["bytes"]["edge_down"] else "",
        "updates": tallied(summary["verdicts"]),
        "of edges": tallied(summary["edge_verdicts"]),
        "suspect": _suspects(summary["nodes"]),
        "attack": f"succeeds on {metrics['attack_success']:.1%}" if built_in and "attack_success" in metrics else "",
        "missing": printable(", ".join(summary["missing"])),
        "unfit": summary.get("withheld", ""),
        "report": str(out / REPORT_FILE),
        "saved in": str(out),
    }
    return "\n".join(f"{label:<10}{text}" for label, text in lines.items() if text)
