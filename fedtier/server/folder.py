"""The RUN folder: opening it, committing each round, and writing the results."""

import json
import logging
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from fedtier.common.aggregation.verdicts import TRAIN_LOSS, Verdict, untimed
from fedtier.common.config.settings import FREE_KEYS
from fedtier.common.errors import InputError
from fedtier.common.model.saved import MODEL_FILE, note_code
from fedtier.common.storage.content import Content
from fedtier.common.storage.details import DETAILS_FILE, Details, MeasureName
from fedtier.common.storage.files import as_json, copy_atomically, has_content, names_in, write_atomically, writing
from fedtier.common.storage.names import RUN_FILE, SUMMARY_FILE, RunKey
from fedtier.common.storage.store import Checkpoint
from fedtier.common.task.anomaly import FAULT, NORMAL
from fedtier.common.task.supervised import Metrics
from fedtier.report.files import HISTORY_FILE, Ending, marked_in_use, read, reading
from fedtier.report.logged import kept_warnings
from fedtier.report.page import write_report
from fedtier.server.history import HistoryWriter
from fedtier.server.identity import differences_from, identity
from fedtier.server.plan import Plan
from fedtier.server.totals import LINKS, Totals, separate_tiers

log = logging.getLogger(__name__)
FORMAT = 2  # in 1, constant buffers travel and are stored like any other
CHECKPOINT = "checkpoint.sqlite"
REPLACED_MODEL = "model.replaced.safetensors"


def _measure(plan: Plan) -> MeasureName:
    spec, labels = plan.model.spec, plan.test.y
    if spec.anomaly and (labels == FAULT).any() and (labels == NORMAL).any():
        return "roc_auc"
    if spec.own_task or spec.anomaly:
        return "loss"
    if not spec.classes:
        return "rmse"
    return "balanced_accuracy" if spec.shares else "accuracy"


def _details(plan: Plan) -> Details:
    return Details(
        settings={key: value for key, value in plan.settings.flattened().items() if key in FREE_KEYS},
        parameters=plan.model.layout.total,
        label=plan.model.spec.schema.label,
        measure=_measure(plan),
        public_rows=sum(map(len, plan.pools.parts)),
        test_rows=len(plan.test),
        by_devices=not len(plan.test),
        from_python=plan.from_python,
    )


def _traffic(verdicts: list[Verdict]) -> tuple[int, int]:
    return sum(verdict.bytes_up for verdict in verdicts), sum(verdict.bytes_down for verdict in verdicts)


class RunFolder:
    """Only one process at a time can have a RUN open."""

    def __init__(self, path: Path, plan: Plan, run: str | None = None) -> None:
        """`run` is the id for a new run, if the fleet has been told one already."""
        self.path, self.last_line = path, b""
        self.store = checkpoint_of(path)
        with ExitStack() as opened, reading():
            opened.callback(self.store.close)
            self.run, self._code = self._identify(plan, run or secrets.token_hex(4)), plan.code
            saved = self.store.get(RunKey.TOTALS)
            self.totals = totals = msgspec.json.decode(saved, type=Totals) if saved else Totals()
            if totals.rounds > plan.settings.server.rounds:
                raise InputError(
                    f"{path} has {totals.rounds} rounds, more than server.rounds = {plan.settings.server.rounds}. "
                    "Raise that, or choose another --out."
                )
            self._history = HistoryWriter(path / HISTORY_FILE, totals.rounds)
            self._refuse_newer_files(plan.settings.server.rounds)
            with writing(path):
                self._history.resume(totals.history_length, totals.history_checksum)
                opened.enter_context(marked_in_use(path))
            if totals.edge_verdicts and not totals.edge_nodes:
                separate_tiers(totals, path)
            self.details = _details(plan)
            self.note(public_only=self.totals.public_only)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _identify(self, plan: Plan, new_id: str) -> str:
        """The checkpoint has a copy of run.json, which tells a damaged file from a change of settings."""
        file, now, copy = self.path / RUN_FILE, identity(plan), self.store.get(RunKey.IDENTITY)
        if not file.exists():
            if self.store.get(RunKey.TOTALS) and not copy:
                raise InputError(
                    f"{file} is gone, so nothing says what made this run. Restore it, or choose another --out."
                )
            if copy:
                log.warning("%s was gone, and is written again from the checkpoint", file)
            write_atomically(file, copy or as_json({"format": FORMAT, "id": new_id, **now}))
        remedy = "Restore it, or " + ("delete it to use the checkpoint's copy." if copy else "choose another --out.")
        try:
            made = json.loads(content := file.read_bytes())
            if made["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {made['format']}, and this release reads {FORMAT}. Upgrade fedtier. "
                    f"If no later release wrote it, {file} is damaged. {remedy}"
                )
            run, settings, fingerprints = str(made["id"]), dict(made["settings"]), dict(made["fingerprints"])
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {type(error).__name__}: {error!s:.100}. {remedy}") from None
        if copy and made != json.loads(copy):
            raise InputError(f"{file} is damaged, or is not of the same run as {CHECKPOINT}. {remedy}")
        differences = differences_from(settings, fingerprints, plan)
        if differences.keys() == {"privacy.answers"}:
            raise InputError(
                f"{self.path} spreads its privacy budget over {settings['privacy.answers']} answers of each device, so "
                "server.rounds cannot change. Train on in a new run with model.start: its ε adds to this one's."
            )
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences.values())}. Undo that, or choose another --out."
            )
        self.released: bool = made["format"] == 1
        if self.released:
            plan.model.assume(msgspec.structs.replace(plan.model.traits, constants=()))
        if not copy:
            self.store.put(RunKey.IDENTITY, content)
        return run

    def _ending(self) -> Ending | None:
        """None unless there is a summary that can be read."""
        with suppress(InputError):
            return read(self.path / SUMMARY_FILE, Ending)
        return None

    def _refuse_newer_files(self, planned: int) -> None:
        """Going on from a checkpoint that was restored alone would overwrite the later results beside it."""
        totals, ending = self.totals, self._ending()
        if ending:  # both numbers, so that one damaged digit is not taken for a later round
            later_results = ending.rounds > totals.rounds and ending.seconds > totals.seconds
        else:
            later_results = totals.rounds < planned and not self.store.get(RunKey.FINISHED)
        names = [MODEL_FILE, SUMMARY_FILE] * later_results + [HISTORY_FILE] * (self._history.uncommitted > 1)
        if newer := ", ".join(name for name in names if (self.path / name).exists()):
            raise InputError(
                f"{self.path / CHECKPOINT} ends at round {totals.rounds}, and is older than {newer} beside it. Restore "
                f"the latest checkpoint or, to go on from this one, move {newer} out of the folder."
            )

    def note(self, **news: object) -> None:
        """Change fields of details.json, and bring its warnings up to date. Every start writes it anew."""
        self.details = msgspec.structs.replace(self.details, warnings=kept_warnings(), **news)
        write_atomically(self.path / DETAILS_FILE, as_json(self.details), durable=False)

    def commit(
        self,
        metrics: Metrics,
        seconds: float,
        edges: list[Verdict],
        devices: list[Verdict],
        training: Mapping[str, float],
    ) -> None:
        """End a round: add its line to the history, then commit the checkpoint.

        `training` has the means of what the devices report of their training.
        """
        totals, history = self.totals, self._history
        traffic = dict(zip(LINKS, (*_traffic(devices), *_traffic(edges)), strict=True))
        totals.client_metrics = {name: value for name, value in training.items() if name != TRAIN_LOSS}
        line = {
            "round": totals.rounds + 1,
            "metrics": metrics,
            TRAIN_LOSS: training.get(TRAIN_LOSS),
            **({"client_metrics": totals.client_metrics} if totals.client_metrics else {}),
            "bytes": traffic,
            "seconds": seconds,
            "verdicts": untimed(edges + devices),
            "node_seconds": [round(verdict.seconds, 4) for verdict in edges + devices],
        }
        self.last_line = msgspec.json.encode(line)
        history.append(self.last_line + b"\n")
        totals.history_length, totals.history_checksum = history.length, history.checksum
        totals.rounds, totals.seconds = totals.rounds + 1, totals.seconds + seconds
        totals.bytes = {link: totals.bytes[link] + traffic[link] for link in LINKS}
        totals.metrics = metrics
        totals.count(edges, devices)
        self.store.put(RunKey.TOTALS, msgspec.json.encode(totals))
        self.store.commit()
        if kept_warnings() != self.details.warnings:
            self.note()

    def finish(self, model: Content, summary: Mapping[str, object]) -> None:
        """Write the results, unless they are there already."""
        note_code(self.path, self._code)
        rounds, ending = str(self.totals.rounds).encode(), self._ending()
        noted = self.store.get(RunKey.FINISHED) == rounds
        # Release 0.1 made no note of having finished, and its summary has other keys: that is no damage.
        for name, content, again in (
            (MODEL_FILE, model, noted or (ending is not None and ending.rounds == self.totals.rounds)),
            (SUMMARY_FILE, as_json(summary), noted or ending is None),
        ):
            file = self.path / name
            if has_content(file, content):
                continue
            if again and file.exists():
                log.warning("%s is damaged or of another release, and is written again from the checkpoint", file)
                if name == MODEL_FILE:
                    copy_atomically(file, self.path / REPLACED_MODEL)
                    log.warning("the file that was there is now %s", self.path / REPLACED_MODEL)
            write_atomically(file, content)
        if not noted:
            self.store.put(RunKey.FINISHED, rounds)
            self.store.commit()
        self.note()
        try:
            write_report(self.path)
        except InputError as error:  # the fleet must still get its model
            log.warning("no page was written: %s", error)


def checkpoint_of(path: Path) -> Checkpoint:
    """Open the checkpoint of the RUN at `path`, and make the folder if there is none."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        present = names_in(path)
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}. Choose a folder that can be written.") from None
    if present and CHECKPOINT not in present:
        raise InputError(f"--out {path} holds files but no {CHECKPOINT} to resume from. Choose a new or empty folder.")
    return Checkpoint(path / CHECKPOINT, bulk=True, remedy="Restore it, or choose another --out.")
