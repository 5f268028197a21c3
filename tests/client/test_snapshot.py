import gzip
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedtier.client.large import LargeDevice
from fedtier.client.rows import FileRows, remembered
from fedtier.client.snapshot import SNAPSHOT_FILE, remove_unused
from fedtier.common.config.settings import Client, Data, Settings
from fedtier.common.errors import InputError
from fedtier.common.protocol.own_code import OwnCode
from fedtier.common.storage.store import MemoryStore
from fedtier.common.task.datasets import as_tensors
from fedtier.common.task.examples import Rows
from fedtier.data.describing import describe_files
from fedtier.data.reading import file_examples, no_rows
from fedtier.data.schema.fleet import spec_of_fleet
from tests.deployment.fleet import set_constants
from tests.logs import HEADER, LOW_LIMITS, TASKS, lines, write_log


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    set_constants(LOW_LIMITS, monkeypatch.setattr)


def setup_for(source, task):
    data = Data(source=None, public=0, test=0, **{key.removeprefix("data."): v for key, v in TASKS[task].items()})
    spec = spec_of_fleet(describe_files(str(source), data), data)
    return setup_of(Settings(data=data, client=Client(holdout=0.2)), spec)


def setup_of(settings, spec):
    return SimpleNamespace(settings=settings, model=SimpleNamespace(spec=spec), shared=as_tensors(no_rows(spec)))


def load(source, setup, state, store=None):
    store = MemoryStore() if store is None else store
    return remembered(FileRows(str(source), "pi", OwnCode()), store, state)(setup)[1]


def everything(rows):
    return rows.take(np.arange(len(rows)))


def same(one, other):
    one, other = everything(one), everything(other)
    return torch.equal(one.x, other.x) and torch.equal(one.y, other.y)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("count", [800, 4000])
def test_a_snapshot_has_the_rows_of_the_whole_log_and_is_smaller(tmp_path, task, count):
    setup = setup_for(log := write_log(tmp_path / "log.csv", lines(count)), task)
    rows = load(log, setup, tmp_path)
    assert isinstance(rows, Rows) == (count == 800)
    assert same(rows, as_tensors(file_examples(str(log), setup.model.spec, growing=True)))
    assert (tmp_path / SNAPSHOT_FILE).stat().st_size < log.stat().st_size / 2
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", SNAPSHOT_FILE}


@pytest.mark.parametrize("task", ["amounts in time", "windows", "forecast"])
def test_a_shuffled_rotated_and_compressed_log_is_described_and_stored_alike(tmp_path, task):
    setup = setup_for(log := write_log(tmp_path / "log.csv", rows := lines(6000)), task)
    random.Random(0).shuffle(rows)
    write_log(tmp_path / "logs" / "now.csv", rows[:3500])
    (tmp_path / "logs" / "old.csv.gz").write_bytes(gzip.compress((HEADER + "".join(rows[3500:])).encode()))
    assert setup_for(tmp_path / "logs", task).model.spec == setup.model.spec
    assert same(everything(load(log, setup, tmp_path)), load(tmp_path / "logs", setup, tmp_path / "logs"))


@pytest.mark.parametrize("task", ["amounts in time", "anomalies", "windows", "forecast"])
@pytest.mark.parametrize("count", [800, 4000])
def test_rows_without_a_time_are_neither_described_nor_trained_on(tmp_path, caplog, task, count):
    rows, timeless = lines(count), ["," + row.partition(",")[2] for row in lines(30, seed=1)]
    setup = setup_for(clean := write_log(tmp_path / "clean" / "log.csv", rows), task)
    log = write_log(tmp_path / "log.csv", rows + timeless)
    data, spec, expected = setup.settings.data, setup.model.spec, load(clean, setup, clean.parent)
    for told, known in [(data, None), (data, spec), (data.model_copy(update={"time": None}), None)]:
        assert describe_files(str(log), told, known) == describe_files(str(clean), told, known)
    assert same(load(log, setup, tmp_path), expected)
    assert caplog.text.count("skipped 30 rows without a time") == 1
    assert same(as_tensors(file_examples(str(log), spec, growing=True)), expected)


def test_a_log_whose_times_are_all_missing_is_refused_with_that_cause(tmp_path):
    setup = setup_for(write_log(tmp_path / "clean.csv", lines(50)), "amounts in time")
    log = write_log(tmp_path / "log.csv", ["," + row.partition(",")[2] for row in lines(50)])
    for reading in (lambda: load(log, setup, tmp_path), lambda: describe_files(str(log), setup.settings.data)):
        with pytest.raises(InputError, match="column 'time' has times"):
            reading()


def test_a_large_log_is_described_with_its_true_counts_and_its_rare_class(tmp_path):
    log = write_log(tmp_path / "log.csv", rows := lines(8000))
    data = Data(label="state", group="")
    counts = {name: 5 * round(sum(row.endswith(f",{name}\n") for row in rows) / 5) for name in ("fault", "high", "low")}
    total = 5 * round(sum(not row.endswith(",\n") for row in rows) / 5)
    unknown = describe_files(str(log), data)
    for description in (unknown, describe_files(str(log), data, spec_of_fleet(unknown, data))):
        assert {size: cohort.classes for size, cohort in description.sizes.items()} == {total: counts}


def test_no_window_of_a_large_log_spans_two_devices(tmp_path):
    rows = [f"{row % 2},{row // 2},{row % 2 * 100 + row % 7}\n" for row in range(4000)]
    (log := tmp_path / "log.csv").write_text("unit,t,flow\n" + "".join(rows))
    data = Data(
        source=None, public=0, test=0, label="flow", time="t", device="unit", horizon=1, window=4, task="regression"
    )
    spec = spec_of_fleet(describe_files(str(log), data), data)
    windows = everything(load(log, setup_of(Settings(data=data), spec), tmp_path))
    above = windows.x[:, :, 0] > windows.x[:, :, 0].mean()
    assert len(windows) == 2 * (2000 - 4) and (above == (windows.y > windows.y.mean())[:, None]).all()


def test_a_damaged_or_missing_snapshot_is_made_again_if_the_log_allows(tmp_path):
    setup = setup_for(log := write_log(tmp_path / "log.csv", rows := lines(4000)), "classes")
    store, file = MemoryStore(), tmp_path / SNAPSHOT_FILE
    first = everything(load(log, setup, tmp_path, store))
    write_log(log, rows + lines(300, 1))
    for damage in (lambda: file.write_bytes(file.read_bytes()[:-1]), file.unlink):
        damage()
        assert same(first, load(log, setup, tmp_path, store))
    write_log(log, lines(4000, 1))
    assert same(first, load(log, setup, tmp_path, store))
    file.unlink()
    with pytest.raises(
        InputError, match=r"rows.snapshot is missing, and the log no longer has .* delete .*state.sqlite"
    ):
        load(log, setup, tmp_path, store)


def test_only_the_snapshot_that_the_checkpoint_names_is_kept(tmp_path):
    setup = setup_for(log := write_log(tmp_path / "log.csv", lines(800)), "classes")
    (state := tmp_path / "state").mkdir()
    load(log, setup, state, store := MemoryStore())
    for left in ("part", "unsorted"):
        (state / f".{SNAPSHOT_FILE}.{left}").touch()
    remove_unused(state, store)
    assert [path.name for path in state.iterdir()] == [SNAPSHOT_FILE]
    remove_unused(state, MemoryStore())
    assert not list(state.iterdir())


def large_device(tmp_path, task):
    """With all rows that it may train on, and those that it holds out."""
    setup = setup_for(log := write_log(tmp_path / "log.csv", lines(4000)), task)
    device = LargeDevice(rows := load(log, setup, tmp_path), setup, "pi", None)
    return len(rows), device.training_rows(np.arange(device.size)), [device.rows.steering, device.rows.reported]


def test_a_large_device_trains_on_every_row_but_a_bounded_holdout(tmp_path):
    count, training, held = large_device(tmp_path, "classes")
    assert [len(part) for part in held] == [40, 40] and len(training) == count - 80


def test_a_large_device_trains_on_no_row_of_a_group_that_it_holds_out(tmp_path):
    count, training, held = large_device(tmp_path, "groups")
    assert 0.7 < len(training) / count < 0.9
    assert not {*training.group.tolist()} & {*torch.cat([part.group for part in held]).tolist()}


def test_a_large_device_trains_on_no_label_within_or_after_a_window_that_it_holds_out(tmp_path):
    count, training, (steering, reported) = large_device(tmp_path, "forecast")
    (log,) = training.sources
    assert 0.7 < len(training) / count < 0.8 and len(steering) and len(reported)
    assert log.targets(training.numbers).max() < log.rows(steering.numbers).min()


def test_a_large_log_says_once_what_it_skips_and_clips(tmp_path, caplog):
    setup = setup_for(log := write_log(tmp_path / "log.csv", rows := lines(4000)), "amounts in time")
    caplog.clear()
    assert everything(load(log, setup, tmp_path)).y.max() == 10
    blank = [line for line, row in enumerate(rows, 2) if not row.split(",")[4]]
    wild, skipped = sorted(record.getMessage() for record in caplog.records if record.levelname == "WARNING")[::-1]
    assert wild.startswith("1 labels in column 'flow' lie far")
    assert f"skipped {len(blank)} rows without a label" in skipped and skipped.endswith(f"line {blank[0]}")


@pytest.mark.parametrize("count", [800, 4000])
def test_a_log_that_has_just_rotated_has_the_rows_that_it_had_before(tmp_path, count):
    setup = setup_for(log := write_log(tmp_path / "logs" / "log.csv", lines(count)), "forecast")
    x = everything(load(log, setup, tmp_path)).x
    log.rename(log.with_name("log.csv.1"))
    write_log(log, [])
    assert setup_for(log.parent, "forecast").model.spec == setup.model.spec
    assert everything(load(log.parent, setup, tmp_path)).x.equal(x)


@pytest.mark.parametrize("count", [800, 4000])
def test_a_snapshot_turns_milliseconds_into_seconds_once(tmp_path, count):
    (log := tmp_path / "log.csv").write_text("t_ms,flow\n" + "".join(f"{500 * i},{i % 31}\n" for i in range(count)))
    data = Data(source=None, public=0, test=0, label="flow", window="2s", horizon="1s", task="regression")
    setup = setup_of(Settings(data=data), spec_of_fleet(describe_files(str(log), data), data))
    (stored,) = everything(load(log, setup, tmp_path)).sources
    assert stored.time[:3].tolist() == [0, 0.5, 1]
