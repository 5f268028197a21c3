"""A comparison from its settings to its folder: every entry on the same split, seed by seed."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from fedtier.common.aggregation.verdicts import edge_labels
from fedtier.common.config.loading import public_users, resuming
from fedtier.common.config.settings import BUILT_IN, Settings
from fedtier.common.errors import InputError
from fedtier.common.storage.files import as_json, names_in, write_atomically
from fedtier.common.task.examples import Pools
from fedtier.common.training.statistics import has_local_statistics
from fedtier.data.splits.cutting import Site
from fedtier.data.trial import Trial
from fedtier.report.comparison.page import comparison_page
from fedtier.report.comparison.summaries import (
    LOCAL,
    NO_PUBLIC,
    POOLED,
    PUBLIC,
    SOME_PUBLIC,
    TREES,
    Comparison,
    Summary,
)
from fedtier.report.files import HistoryLines, Scored
from fedtier.report.measures import MEASURES, Measure
from fedtier.server.folder import RunFolder
from fedtier.server.plan import Origin
from fedtier.simulation.api import run
from fedtier.simulation.compare.baselines import MOST_DEVICES, MOST_SITES, reference, scored_sites, scoring, site_score
from fedtier.simulation.compare.entries import (
    OWN,
    REFERENCES,
    departures,
    federated,
    needs_public,
    with_data,
    with_method,
)
from fedtier.simulation.run import Simulation, default_out, prepare, released_out

log = logging.getLogger(__name__)
SHARED = "references"  # the folder that says what the comparison was made with, and keeps the references' scores
PAGE, SUMMARIES = "comparison.html", "comparison.json"
OF_DEVICE_ROWS = (NO_PUBLIC, SOME_PUBLIC, POOLED, TREES, LOCAL)  # the entries that need the devices' rows


def compare(
    settings: Settings,
    origin: Origin,
    title: str,
    names: Sequence[str],
    seeds: int,
    out: Path | None,
    progress: bool = False,
) -> tuple[Comparison, Path]:
    """Returns the folder too. What it holds already is not trained again."""
    if not out and not origin.datasets:
        out = released_out(settings, origin, title, "compare-", SHARED)
    given, settings = settings, resuming(settings, out and out / SHARED)
    if settings.data.test == 0:  # every entry is scored on the same rows
        settings = with_data(settings, test=None)
    trial = origin.trial(settings)
    if not trial.spec.schema.features or origin.own.task or trial.spec.anomaly:
        names = [name for name in names if name != TREES]
    if not names:
        raise InputError(f"--only: {TREES} needs a table, and classification or regression. Choose another entry.")
    possible = _possible(names, settings, trial, origin)
    first = prepare(settings if _has_public(trial) else with_method(settings, "fedavg"), trial, origin)
    if first.plan.partial:
        raise InputError("compare scores shared models, which under client.local need public rows. Set data.public.")
    if NO_PUBLIC in possible and has_local_statistics(first.plan.model, settings.client.local):
        log.warning("%s is left out: under client.local it has no shared model to score", NO_PUBLIC)
        names, possible = ([name for name in each if name != NO_PUBLIC] for each in (names, possible))
        if not possible:
            raise InputError(f"--only: no entry is left. Name another than {NO_PUBLIC}.")
    out = out or default_out(first.plan, title, "compare-", SHARED)
    subject, notes = OWN if departures(given) else given.preset, list(_notes(first, given, names, possible))
    summaries, curves = [], dict[str, list[list[float]]]()
    _check_folder(out)
    with RunFolder(out / SHARED, first.plan) as shared:
        measure = MEASURES[shared.details.measure]
        for seed in range(settings.seed, settings.seed + seeds):
            seeded = settings.model_copy(update={"seed": seed})
            trial = trial if seed == settings.seed else origin.trial(seeded)
            methods = federated(seeded)
            for name in possible:
                folder = out / name / f"seed-{seed}"
                method, rows = methods.get(name, methods["fedavg"]), trial
                if name in (NO_PUBLIC, SOME_PUBLIC):
                    method, rows = _cut_anew(method, trial, origin)
                simulation = prepare(resuming(method, folder), rows, _fresh(origin))
                if name in REFERENCES:
                    summary = _remembered(name, simulation, shared)
                else:
                    summary = _federated(simulation, folder, progress)
                    curves.setdefault(name, []).append(_curve(folder, summary["rounds"], measure))
                summaries.append({"name": name, "seed": seed} | summary)
                score = f"{measure.label} {measure.phrase(measure.of(summary['metrics']))}"
                log.info("%d/%d: %s, seed %d: %s", len(summaries), seeds * len(possible), name, seed, score)
        comparison = Comparison(title, summaries, measure, subject, notes, curves)
        write_atomically(out / SUMMARIES, as_json(summaries))
        write_atomically(out / PAGE, comparison_page(comparison).encode(errors="replace"))  # names can be any bytes
    return comparison, out


def _cut_anew(method: Settings, trial: Trial, origin: Origin) -> tuple[Settings, Trial]:
    """For an entry with other public rows. The test rows are cut first, and so stay the same."""
    data, spec = method.data, trial.spec
    if spec.classes and not (origin.datasets or data.loader or data.source in BUILT_IN):
        method = with_data(method, classes=list(spec.schema.levels or spec.classes))  # scores must be of the same ones
    found = origin.trial(method)
    if data.public == 0:  # public rows that were given in Python
        found = replace(found, pools=Pools(*(part.none() for part in found.pools.parts)))
    return method, found


def _fresh(origin: Origin) -> Origin:
    """A strategy that was given as an object must not take its momentum from one run into the next."""
    return replace(origin, own=replace(origin.own, strategies=copy.deepcopy(origin.own.strategies)))


def _check_folder(out: Path) -> None:
    with suppress(OSError):  # it is yet to be made, or `RunFolder` will say what is wrong
        present = names_in(out)
        if present and SHARED not in present:
            raise InputError(f"--out {out} holds files but no comparison to resume. Choose a new or empty folder.")


def _curve(run: Path, rounds: int, measure: Measure) -> list[float]:
    """NaN for the rounds that a damaged history has lost. Opening the RUN has named that damage already."""
    scores = {}
    with suppress(InputError):
        scores = {line.round: line.metrics for line in HistoryLines(run, Scored).new()}
    return [measure.of(scores.get(number, {})) for number in range(1, rounds + 1)]


def _has_public(trial: Trial) -> bool:
    return all(map(len, trial.pools.parts))


def _possible(names: Sequence[str], settings: Settings, trial: Trial, origin: Origin) -> list[str]:
    methods = federated(settings)
    names = [name for name in names if not trial.paths or name not in OF_DEVICE_ROWS]
    if not names:
        raise InputError(f"--only: {', '.join(OF_DEVICE_ROWS)} need the devices' rows, which your own clients keep.")
    needy = set[str]()
    if not _has_public(trial):
        # A few labelled rows are an error for every method that would use them.
        needs = public_users if trial.pools.server_held else needs_public
        needy = {PUBLIC, *(name for name, method in methods.items() if needs(method))} - {NO_PUBLIC, SOME_PUBLIC}
    if not trial.pools.shared:  # `default` is that entry already
        needy.add(NO_PUBLIC)
    if SOME_PUBLIC in names and not _has_public(_cut_anew(methods[SOME_PUBLIC], trial, origin)[1]):
        needy.add(SOME_PUBLIC)
    if possible := [name for name in names if name not in needy]:
        return possible
    raise InputError(f"--only: {', '.join(names)} cannot run without 4 public rows or more. Raise data.public.")


def _remembered(name: str, simulation: Simulation, shared: RunFolder) -> Summary:
    key = f"{name}/{simulation.plan.settings.seed}"
    if (saved := shared.store.get(key)) is None:
        shared.store.put(key, saved := msgspec.json.encode(reference(name, simulation)))
        shared.store.commit()
    return msgspec.json.decode(saved, type=Summary)


def _federated(simulation: Simulation, out: Path, progress: bool) -> Summary:
    """The run's summary, with its sites in place of its nodes."""
    result = run(simulation, out, "", "local", progress, strict=False)
    weights, nodes = simulation.plan.model.layout.weights(result.state_dict()), result.summary["nodes"]
    sites = {
        name: site_score(simulation, scoring(simulation, weights), site)
        | {"kept": _kept(name, site, simulation.trial, nodes)}
        for name, site in scored_sites(simulation).items()
    }
    return {key: value for key, value in result.summary.items() if key != "nodes"} | {"sites": sites}


def _kept(name: str, site: Site, trial: Trial, nodes: Summary) -> float | None:
    """The share of its devices' updates that were kept or, if that is less, of its edge's. None if never asked."""
    shares = []
    devices = {key: node for key, node in nodes.items() if "devices" not in node}
    edge = nodes.get(edge_labels(trial.edges, devices)[name], {}) if name in trial.edges else {}
    for senders in ([devices.get(device, {}) for device in site.devices], [edge]):
        verdicts = Counter[str]()
        for sender in senders:
            verdicts.update(sender.get("verdicts", {}))
        if verdicts:
            shares.append(sum(n for said, n in verdicts.items() if said.startswith("kept")) / verdicts.total())
    return min(shares, default=None)


def _notes(first: Simulation, settings: Settings, names: Sequence[str], possible: Sequence[str]) -> Iterator[str]:
    devices, sites = len(first.trial.devices), len(first.trial.sites)
    skipped = [name for name in names if name not in possible]
    if private := [name for name in skipped if first.trial.paths and name in OF_DEVICE_ROWS]:
        yield f"Left out, as your own clients keep their rows: {', '.join(private)}."
    if skipped := [name for name in skipped if name not in private]:
        yield f"Left out, for want of public rows: {', '.join(skipped)}. Set data.public to include them."
    if settings.data.test == 0:
        yield "data.test is 0, so test rows were held out for this comparison alone."
    if keys := departures(settings):
        yield f"Your {', '.join(keys)} would change what a preset is, so only the entry {OWN} has that."
    if LOCAL in possible:
        who = f"{MOST_DEVICES} of the {devices:,} devices, drawn by lot" if devices > MOST_DEVICES else "the devices"
        yield f"local-only is the mean over {who}. Each trains on its own rows and is scored on all the test rows."
    if sites > MOST_SITES:
        yield f"{MOST_SITES} of the {sites:,} sites are scored, drawn by lot."
    if settings.attack.kind:
        yield f"The fleet is under the attack {settings.attack.kind}. The references train on honest rows."
