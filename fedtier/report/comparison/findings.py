"""Whether federation pays, for the fleet and for each site, in plain sentences."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedtier.report.comparison.summaries import LOCAL, NO_PUBLIC, PUBLIC, SOME_PUBLIC, Comparison
from fedtier.report.measures import mean_and_deviation

CONFIDENCE = 0.95  # of a one-sided paired t-test
MOST_SITE_FINDINGS = 5
OFTEN_KEPT = 0.8


@dataclass(frozen=True)
class Finding:
    text: str
    good: bool


@dataclass(frozen=True)
class Lead:
    """Of one entry over another. Both had the same split under a seed, so the differences are taken seed by seed."""

    mean: float  # infinite if a score is not finite
    seeds: int
    clear: bool  # whether its sign is beyond the seeds' chance


def lead(comparison: Comparison, name: str, other: str, site: str | None = None) -> Lead:
    from scipy import stats

    ours, theirs = comparison.scores(name, site), comparison.scores(other, site)
    mean, deviation = mean_and_deviation({s: comparison.measure.sign * (ours[s] - theirs[s]) for s in ours})
    if np.isnan(mean):
        return Lead(-np.inf if np.isnan(comparison.mean(name, site)) else np.inf, len(ours), clear=True)
    clear = len(ours) > 1 and abs(mean) > float(stats.t.ppf(CONFIDENCE, len(ours) - 1)) * deviation / len(ours) ** 0.5
    return Lead(mean, len(ours), clear)


def _against(comparison: Comparison, name: str, other: str, site: str | None = None) -> str:
    ours, theirs = (comparison.measure.phrase(comparison.mean(entry, site)) for entry in (name, other))
    return f"{comparison.measure.label} {ours} against {theirs}"


def _doubt(found: Lead) -> str:
    if found.clear:
        return ""
    return ", on one seed, so this may be chance" if found.seeds == 1 else f", within the spread of {found.seeds} seeds"


def public_findings(comparison: Comparison) -> Iterator[Finding]:
    subject = comparison.subject
    if not subject or PUBLIC not in comparison.names:
        return
    leads = {
        name: lead(comparison, name, PUBLIC) for name in comparison.federated if name == subject or name != NO_PUBLIC
    }
    won = [name for name, found in leads.items() if found.mean > 0 and (found.clear or found.seeds == 1)]
    detail = _against(comparison, subject, PUBLIC) + _doubt(leads[subject])
    if subject in won:
        yield Finding(f"Federation beats the public rows alone: {subject} has {detail}.", good=True)
        if others := [name for name in leads if name not in won]:
            yield Finding(f"No gain over those rows was shown for {', '.join(others)}.", good=False)
        return
    how = " by a clear margin" * (leads[subject].mean > 0)
    if won:
        text = f"Under {subject}, federation does not beat the public rows alone{how}: {detail}."
        yield Finding(f"{text} It does under {', '.join(won)}.", good=False)
    else:
        yield Finding(f"Federation does not beat the public rows alone{how}: {subject} has {detail}.", good=False)


def sharing_findings(comparison: Comparison) -> Iterator[Finding]:
    """What public rows buy under `default`."""
    for sharing, private in (("default", NO_PUBLIC), (SOME_PUBLIC, "default")):
        if sharing in comparison.names and private in comparison.names:
            found = lead(comparison, sharing, private)
            detail = f"{sharing} has {_against(comparison, sharing, private)} under {private}{_doubt(found)}."
            if found.mean > 0 and found.clear:
                yield Finding(f"Sharing some public rows buys a better model: {detail}", good=True)
            else:
                yield Finding(f"No gain from sharing public rows was shown: {detail}", good=True)


def site_findings(comparison: Comparison) -> Iterator[Finding]:
    subject, sites = comparison.subject, comparison.sites
    if not subject or not sites or LOCAL not in comparison.names:
        return
    leads = {site: lead(comparison, subject, LOCAL, site) for site in sites}
    losers = sorted((site for site in sites if leads[site].mean < 0), key=lambda s: (not leads[s].clear, leads[s].mean))
    for site in losers[:MOST_SITE_FINDINGS]:
        text = f"Site {site!r} does worse under {subject} than alone: {_against(comparison, subject, LOCAL, site)}"
        text += f" on its {comparison.test_rows(site):,} test rows{_doubt(leads[site])}."
        if (kept := comparison.kept(site)) is not None and kept < OFTEN_KEPT:
            text += f" {kept:.0%} of its updates were kept."
        yield Finding(text, good=False)
    if len(losers) > MOST_SITE_FINDINGS:
        yield Finding(f"In all, {len(losers)} of the {len(sites)} sites scored do worse than alone.", good=False)
    if not losers:
        yield Finding(f"None of the {len(sites)} sites scored does worse under {subject} than alone.", good=True)


def forecast_findings(comparison: Comparison) -> Iterator[Finding]:
    measure, subject = comparison.measure, comparison.subject
    if subject and (scores := comparison.persistence(measure)):
        ours, theirs = comparison.mean(subject), mean_and_deviation(scores)[0]
        beats = measure.sign * (ours - theirs) > 0
        detail = f"{subject} has {measure.label} {measure.phrase(ours)} against {measure.phrase(theirs)}"
        yield Finding(f"The forecast {'beats' if beats else 'does not beat'} persistence: {detail}.", good=beats)


def findings(comparison: Comparison) -> list[Finding]:
    kinds = forecast_findings, public_findings, sharing_findings, site_findings
    return [finding for kind in kinds for finding in kind(comparison)]
