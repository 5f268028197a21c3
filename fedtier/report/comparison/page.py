"""A comparison as one page that works offline."""

import numpy as np

from fedtier.report import units
from fedtier.report.comparison.findings import findings
from fedtier.report.comparison.summaries import LOCAL, POOLED, PUBLIC, Comparison
from fedtier.report.comparison.tables import entries_table, sites_table, spread_note
from fedtier.report.html.charts import COLOURS, GREY, Axis, Bar, Level, Series, bars, legend, lines
from fedtier.report.html.markup import Content, card, document, heading, notice, side_by_side, table, tag


def comparison_page(comparison: Comparison) -> str:
    entries = entries_table(comparison)
    return document(
        f"Comparison on {comparison.title}",
        heading(comparison.title, "Does federation pay? Every entry has the same split and seeds."),
        *(notice(finding.text, tone="good" if finding.good else "warn") for finding in findings(comparison)),
        card(
            "Quality, traffic and time",
            table(entries.headings, entries.rows),
            *(tag("p", note, class_="note", style="margin-top:8px") for note in comparison.notes),
            note=spread_note(comparison),
            key="entries",
        ),
        *([_by_round(comparison), _traffic(comparison)] if comparison.federated else []),
        _sites(comparison) if comparison.sites else None,
    )


def _direction(comparison: Comparison) -> str:
    return " Lower is better." * (comparison.measure.sign < 0)


def _colours(comparison: Comparison) -> dict[str, str]:
    """The entry that the findings are about has the first."""
    return dict(zip(sorted(comparison.federated, key=lambda name: name != comparison.subject), COLOURS, strict=False))


def _by_round(comparison: Comparison) -> Content:
    measure, colours = comparison.measure, _colours(comparison)
    series = [
        Series(name, list(enumerate(np.mean(comparison.curves[name], axis=0).tolist(), 1)), colours[name])
        for name in comparison.federated
    ]
    levels = [
        Level(name, comparison.mean(name), colour)
        for name, colour in ((POOLED, "var(--ink)"), (PUBLIC, GREY))
        if name in comparison.names
    ]
    up = Axis(measure.label, measure.phrase)
    chart = lines(series, Axis("round", whole=True), up, levels)
    return card(
        "Quality by round", chart, note=f"Mean {measure.label} on the test rows.{_direction(comparison)}", key="rounds"
    )


def _traffic(comparison: Comparison) -> Content:
    colours = _colours(comparison)

    def over(title: str, links: list[str]) -> Content:
        sizes = {name: sum(comparison.sent(name, link) for link in links) for name in comparison.federated}
        most = max(sizes.values()) or 1
        drawn = bars(Bar(name, size / most, units.size(size), colour=colours[name]) for name, size in sizes.items())
        return card(title, drawn, note="Over a whole run, as encoded.")

    return side_by_side(over("Sent by devices", ["device_up"]), over("Sent on all links", comparison.links))


def _sites(comparison: Comparison) -> Content:
    figures = sites_table(comparison, comparison.names)
    note = f"Each site's {comparison.measure.label} on its own test rows. Alone, it trains on its own rows only."
    note += _direction(comparison)
    drawn = _site_bars(comparison) if comparison.subject and LOCAL in comparison.names else []
    return card("By site", *drawn, table(figures.headings, figures.rows), note=note, key="sites")


def _site_bars(comparison: Comparison) -> list[Content]:
    measure, subject = comparison.measure, comparison.subject
    pairs = {site: (comparison.mean(subject, site), comparison.mean(LOCAL, site)) for site in comparison.sites}
    scores = np.nan_to_num(list(pairs.values()))
    low = 0.0 if measure.percent else min(0.0, 1.1 * float(scores.min()))  # a loss may be negative
    full = 1.0 if measure.percent else float(scores.max()) - low or 1.0
    rows = (
        Bar(site, (ours - low) / full, f"{measure.phrase(ours)} against {measure.phrase(alone)}", (alone - low) / full)
        for site, (ours, alone) in pairs.items()
    )
    return [bars(rows), legend([(subject, COLOURS[0], "box"), ("alone", "var(--ink)", "tick")])]
