"""The part of a run's page that calls for attention: its state, its warnings, and the nodes that are at fault."""

from collections.abc import Iterator, Sequence

from fedtier.common.text import first_few
from fedtier.report.fleet import Entry
from fedtier.report.html.markup import Content, bullets, notice
from fedtier.report.record import RunFiles
from fedtier.report.units import counted

MOST_WARNINGS = 20
FLAGS = {
    "suspect": ("Suspects, found at fault more often than not", "bad"),
    "missing": ("Missing at the end", "warn"),
    "offline": ("Offline", "warn"),
}


def run_notices(record: RunFiles) -> Iterator[Content]:
    if health := record.health:
        if health.reason:
            yield notice(f"{health.state.capitalize()}: {health.reason}", key="reason")
        if health.stalled:
            yield notice(f"Stalled: {health.stalled}", tone="bad", key="stalled")
    if withheld := record.ending.withheld:
        yield notice(f"The model is not fit to deliver: {withheld}.", tone="bad", key="withheld")
    if record.privacy:
        yield notice(f"Privacy: {record.privacy.sentence()}", key="privacy")


def node_notices(nodes: Sequence[Entry]) -> Iterator[Content]:
    for flag, (meaning, tone) in FLAGS.items():
        yield naming(meaning, [node.name for node in nodes if flag in node.flags], tone, key=flag)


def naming(meaning: str, names: Sequence[str], tone: str = "warn", key: str | None = None) -> Content:
    """A notice of the nodes that something is true of, if there are any."""
    return notice(f"{meaning}: {first_few(names)}.", tone=tone, key=key) if names else None


def warnings_card(record: RunFiles) -> Content:
    """What `status` warns of, and then what the terminal did."""
    withheld = record.ending.withheld  # which has its own notice
    logged = [warning for warning in record.details.warnings if not (withheld and withheld in warning)]
    return warnings_of([*record.damage, *(record.health.warnings if record.health else ()), *logged])


def warnings_of(warnings: Sequence[str]) -> Content:
    distinct = list(dict.fromkeys(warnings))
    more = len(distinct) - MOST_WARNINGS
    texts = distinct[:MOST_WARNINGS] + [f"The terminal and `fedtier status` have {more:,} more."] * (more > 0)
    note = "Values from your rows are left out as …, and the terminal has them." * any("…" in text for text in texts)
    return bullets("Warnings", texts, note, "warnings", "warn")


def attack_card(record: RunFiles, nodes: Sequence[Entry]) -> Content:
    """Only a finished simulation says who the attackers were."""
    attackers = [node for node in nodes if "attacker" in node.flags]
    if not attackers:
        return None
    found = [node.name for node in attackers if "suspect" in node.flags]
    missed = [node.name for node in attackers if "suspect" not in node.flags]
    wronged = [node.name for node in nodes if "suspect" in node.flags and "attacker" not in node.flags]
    kept, asked = (sum(sum(node.outcomes[:end]) for node in attackers) for end in (1, None))
    texts = [
        f"Attackers that are suspects ({len(found):,} of {len(attackers):,}): {first_few(found) or 'none'}.",
        f"Attackers that are not: {first_few(missed) or 'none'}.",
        f"Honest nodes that are suspects: {first_few(wronged) or 'none'}.",
        f"Of the attackers' {counted(asked, 'update')}, the fleet kept {kept:,}.",
    ]
    note = f"The simulation knows who ran the attack {record.settings.get('attack.kind')}. The server was not told."
    return bullets("Suspects and real attackers", texts, note, "attackers")
