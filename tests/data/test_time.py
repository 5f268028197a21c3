"""Logs in time, from the files to a trial and a trained model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from fedtier.client.holdout import divided
from fedtier.common.aggregation.evidence import evaluator_for
from fedtier.common.aggregation.scoring import validation_set
from fedtier.common.aggregation.votes import crowds
from fedtier.common.compression.update import Update
from fedtier.common.config.loading import load_settings
from fedtier.common.errors import InputError
from fedtier.common.model.architectures import build
from fedtier.common.model.model import Model
from fedtier.common.task.description import added
from fedtier.common.task.examples import joined
from fedtier.common.training.job import Job
from fedtier.common.training.reference import train_one
from fedtier.common.training.trainer import train
from fedtier.common.training.whitening import whitening_for
from fedtier.data.describing import describe_files
from fedtier.data.trial import load_trial

START = np.datetime64("2024-03-25T00:00:00")
FORECAST = {"data.window": "6h", "data.horizon": "2h"}


def lines(hours=400, devices=3, walk=False):
    rng, found = np.random.default_rng(0), []
    for device in range(devices):
        y = rng.normal(size=hours).cumsum() if walk else 5 * np.sin(np.arange(hours) / 3) + rng.normal(0, 0.2, hours)
        found += [f"d{device},{START + 3600 * hour},{rng.normal():.3f},{y[hour]:.3f}" for hour in range(hours)]
    return found


@pytest.fixture
def told(tmp_path):
    def write(rows, more=(), header="device,when,x,y"):
        (tmp_path / "log.csv").write_text("\n".join([header, *rows, ""]))
        return {"data.source": str(tmp_path / "log.csv"), "data.label": "y", "data.device": "device"} | dict(more)

    return write


def trial_of(values):
    return load_trial(load_settings(None, values))


def simulated(cli, values, out):
    result = cli("simulate", "--out", out, *(f"--set={key}={json.dumps(value)}" for key, value in values.items()))
    assert result.returncode == 0, result.stderr
    return json.loads((out / "summary.json").read_text())


def hours_of(windows):
    """Of each window's first row and of its label."""
    starts, found = np.cumsum([0, *map(len, windows.sources)]), []
    for log, start, stop in zip(windows.sources, starts, starts[1:], strict=False):
        ends = windows.numbers[(start <= windows.numbers) & (windows.numbers < stop)] - start
        found.append(np.c_[log.time[log.rows(ends)[:, 0]], log.time[log.targets(ends)]])
    return (np.concatenate(found) - START.astype(int)) / 3600


@pytest.mark.parametrize("more", [FORECAST, FORECAST | {"data.public": 0}, {}])
def test_reversed_and_shuffled_files_give_the_same_model(cli, told, tmp_path, more):
    rows = lines() + [line.rpartition(",")[0] + ",0.5" for line in lines()[::9]]  # repeated times
    models = []
    for number, order in enumerate([rows, rows[::-1], np.random.default_rng(1).permutation(rows)]):
        simulated(cli, told(order, more | {"server.rounds": 1, "server.baseline": False}), tmp_path / str(number))
        models.append((tmp_path / str(number) / "model.safetensors").read_bytes())
    assert models[0] == models[1] == models[2]
    assert safetensors.torch.load(models[0])


def test_a_wave_is_forecast_far_better_than_by_persistence_and_a_random_walk_is_not(cli, told, tmp_path):
    more = FORECAST | {"server.rounds": 5, "server.baseline": False}
    wave, walk = (simulated(cli, told(lines(walk=walk), more), tmp_path / str(walk)) for walk in (False, True))
    # Two steps of a unit walk, and of 5·sin(t/3), which changes by 10·sin(1/3)·cos.
    assert walk["persistence"]["rmse"] == pytest.approx(2**0.5, rel=0.15)
    assert wave["persistence"]["rmse"] == pytest.approx(10 * np.sin(1 / 3) / 2**0.5, rel=0.05)
    assert 0.95 < walk["metrics"]["rmse"] / walk["persistence"]["rmse"] < 1.15
    assert wave["metrics"]["rmse"] < 0.4 * wave["persistence"]["rmse"]
    assert "predicting the last known value" in (tmp_path / "False" / "report.html").read_text()


def test_forecasters_that_are_merely_similar_keep_their_votes_and_copies_do_not(told):
    trial = trial_of(told(lines(), FORECAST))
    model = Model(build(load_settings(None, {}).model, trial.spec, 0, None), trial.spec)
    validation = validation_set(model, model.initial, trial.test, torch.ones(len(trial.test)))
    # Updates of the linear path alone, whose changes of the outputs are at right angles and of one length.
    weights = next(slot.span for slot in model.layout.parameters if slot.names[0] == "linear.weight")
    inputs = model.module.changes(trial.test.x)
    _, lengths, axes = torch.linalg.svd(inputs - inputs.mean(0), full_matrices=False)

    def alike(cosine):
        values = torch.zeros(2, model.layout.size)
        values[:, weights] = torch.tensor([[1, 0], [cosine, (1 - cosine**2) ** 0.5]]) / lengths[1:3] @ axes[1:3]
        found = evaluator_for(validation).examine([Update(row, None, model.initial.buffers) for row in values])
        return crowds([replace(one, agreement=0.0) for one in found], torch.eye(2))

    assert (alike(0.95), alike(0.99)) == ([1, 1], [2, 2])


LINEAR = """
import math
from torch import nn

def model(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))
"""


@pytest.mark.parametrize(
    ("columns", "window", "more"),
    [
        (60, 4, {"data.public": 0}),
        (60, 4, {"preset": "fedavg"}),
        (8, 60, {"data.public": 100}),
        (8, 60, {"preset": "fedavg", "model.source": "linear_forecast:model"}),
    ],
)
def test_many_steps_or_columns_that_are_alike_do_not_make_a_forecast_diverge(
    cli, told, tmp_path, columns, window, more
):
    rng, hours = np.random.default_rng(0), np.arange(3000)[:, None]
    waves = np.sin(hours / 50 + rng.uniform(0, 0.5, columns)) + rng.normal(0, 0.02, (len(hours), columns))
    rows = [",".join(["d", *(f"{value:.3f}" for value in row)]) for row in waves]
    header = ",".join(["device", "y", *(f"x{number}" for number in range(1, columns))])
    (tmp_path / "linear_forecast.py").write_text(LINEAR)
    more = more | {"data.window": window, "data.horizon": 20, "server.rounds": 4, "server.baseline": False}
    summary = simulated(cli, told(rows, more, header), tmp_path / "run")
    assert summary["verdicts"] == {"kept": 4}
    assert summary["metrics"]["rmse"] < 0.5 * summary["persistence"]["rmse"]


def test_devices_report_persistence_where_there_are_no_test_rows(cli, told, tmp_path):
    more = FORECAST | {"server.rounds": 3, "data.test": 0.0, "data.public": 0}
    summary = simulated(cli, told(lines(), more), tmp_path / "run")
    assert summary["persistence"] == summary["device_metrics"]["persistence"]
    assert summary["persistence"]["rmse"] == pytest.approx(10 * np.sin(1 / 3) / 2**0.5, rel=0.1)


def test_no_window_or_label_crosses_the_cut_off_or_the_holdout(told):
    settings = load_settings(None, told(lines(), FORECAST | {"client.holdout": 0.2}))
    trial = load_trial(settings)
    assert hours_of(trial.test).min() == 320
    assert hours_of(joined([*trial.devices.values(), *trial.pools.parts])).max() == 319
    assert len(trial.pools.shared)
    for name, rows in trial.devices.items():
        training, steering, reported = map(hours_of, vars(divided(rows, settings, name, timed=True)).values())
        assert training.max() < steering.min() and steering.max() < reported.min()
        assert reported.max() == hours_of(rows).max()


@pytest.mark.parametrize("public", [0, 200])
def test_test_rows_do_not_shape_the_schema(told, public):
    wild = [
        line if number % 400 < 320 else line.rsplit(",", 2)[0] + f",{number},900" for number, line in enumerate(lines())
    ]
    one, other = (trial_of(told(rows, FORECAST | {"data.public": public})).spec for rows in (lines(), wild))
    assert one == other


@pytest.mark.parametrize("more", [{}, {"data.split": "last"}, {"data.split": "time", "data.time": "when"}])
def test_a_newest_first_file_is_tested_on_its_latest_rows(told, more):
    trial = trial_of(told([f"d,{START + 3600 * hour},{hour % 7},{hour}.5" for hour in range(500)][::-1], more))
    assert (trial.test.y * trial.spec.scale + trial.spec.centre).tolist() == pytest.approx(np.arange(400, 500) + 0.5)


@pytest.mark.parametrize("split", ["time", "last", "rows"])
def test_rows_without_a_time_are_skipped_under_every_split(told, caplog, split):
    more = {"data.time": "when", "data.split": split}
    clean, untidy = (trial_of(told(lines() + added, more)) for added in ([], ["d0,,0.5,1.5"] * 9))
    assert torch.equal(clean.test.x, untidy.test.x) and torch.equal(clean.devices["d0"].x, untidy.devices["d0"].x)
    assert caplog.text.count("skipped 9 rows without a time") == 1


def test_unrelated_rows_with_a_date_are_still_split_at_random(told):
    rng = np.random.default_rng(0)
    rows = [f"d,{START + 3600 * hour},{rng.normal()},{rng.normal()}" for hour in range(500)]
    assert trial_of(told(rows)).spec.schema.timing is None


def test_trials_that_share_no_moments_are_held_out_whole_and_do_not_see_their_label(told):
    rows = [f"d{d},{t / 4},{np.sin(t / 9):.3f},{'ab'[t // 20 % 2]}" for d in range(10) for t in range(40 + 15 * d)]
    trial = trial_of(told(rows, {"data.window": 4}, header="device,time,x,y"))
    assert (len(trial.devices), trial.spec.shape) == (8, (4, 1))


def test_the_change_to_summer_time_leaves_no_mark(told):
    def local(line):
        device, when, rest = line.split(",", 2)
        offset = 1 + (np.datetime64(when) >= np.datetime64("2024-03-31T01:00:00"))
        return f"{device},{np.datetime64(when) + 3600 * int(offset)}+0{offset}:00,{rest}"

    utc, zoned = (trial_of(told(rows, FORECAST)).devices["d0"].x for rows in (lines(), map(local, lines())))
    assert torch.equal(utc, zoned)


@pytest.mark.parametrize("share", [[], ["--share-rows"]])
def test_a_split_keeps_the_windows(cli, told, tmp_path, share):
    values, out = told(lines(), FORECAST), tmp_path / "parts"
    (tmp_path / "log.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    assert cli("split", tmp_path / "log.toml", "--out", out, *share).returncode == 0
    settings = load_settings(out / "config.toml")
    trial = trial_of(values | ({} if share else {"data.public": 0, "data.test": 0.0}))
    fleet = added(describe_files(str(path), settings.data) for path in (out / "devices").iterdir())
    served = load_trial(settings, devices=False, fleet=fleet)
    assert served.spec.schema.timing == trial.spec.schema.timing
    assert (len(served.test), len(served.pools.shared)) == (len(trial.test), len(trial.pools.shared))
    assert list(map(len, load_trial(settings).devices.values())) == list(map(len, trial.devices.values()))


@pytest.mark.parametrize(("lr", "whitened"), [(0.01, False), (1.0, False), (1.0, True)])  # at 1, steps are bounded
def test_the_batched_trainer_agrees_with_the_reference_on_windows(told, lr, whitened):
    settings = load_settings(None, told(lines(), FORECAST))
    trial = load_trial(settings)
    model = Model(build(settings.model, trial.spec, 0, None), trial.spec)
    whitening = whitening_for(model, model.initial, trial.test) if whitened else ()
    batches = list(np.arange(60).reshape(6, 10))
    jobs = [Job(model, model.initial, rows, batches, lr, whitening=whitening) for rows in trial.devices.values()]
    assert model.manual_backprop
    for job, trained in zip(jobs, train(jobs), strict=True):
        assert torch.allclose(trained.weights.parameters, train_one(job).weights.parameters, atol=1e-5)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"data.window": "a day"}, "is no duration"),
        ({"data.horizon": "1M"}, "is no duration"),
        ({"data.window": "6h", "data.time": ""}, "needs a column of times"),
        ({"data.split": "time", "data.time": ""}, "needs a column of times"),
        ({"data.window": 3, "data.split": "rows"}, "inside the windows"),
        ({"data.time": "clock"}, "no column 'clock'"),
        ({"data.time": "device"}, "no date and no number"),
        ({"data.horizon": "5min"}, "no row has a label at data.horizon"),
    ],
)
def test_settings_that_the_log_cannot_meet_are_refused(told, more, cause):
    with pytest.raises(InputError, match=cause):
        trial_of(told(lines(100), more))


def test_a_class_is_forecast_from_its_own_past_alone(cli, told, tmp_path):
    rows = [f"d{d},{START + 3600 * hour},{'ab'[hour // 4 % 2]}" for d in range(2) for hour in range(401)]
    more = {"data.window": 5, "data.horizon": 1, "server.rounds": 4, "server.baseline": False}
    summary = simulated(cli, told(rows, more, header="device,when,y"), tmp_path / "run")
    assert summary["persistence"]["accuracy"] == pytest.approx(0.75, abs=0.02)
    assert summary["metrics"]["accuracy"] > 0.95


def test_without_times_windows_follow_each_devices_rows_in_the_file(told):
    rows = [f"d{d},{1000 * d + row}.5" for row in range(100) for d in range(2)]
    trial = trial_of(told(rows, {"data.window": 3, "data.horizon": 2}, header="device,y"))
    past = trial.spec.schema.features[-1]
    assert (trial.test.x[0, :, 0] * past.scale + past.centre).tolist() == pytest.approx([80.5, 81.5, 82.5], abs=0.01)
    assert float(trial.test.y[0]) * trial.spec.scale + trial.spec.centre == pytest.approx(84.5, abs=0.01)


def test_one_log_is_divided_into_periods_and_a_later_run_keeps_its_windows(cli, told, tmp_path):
    values = told(lines(1000, 1), FORECAST | {"server.rounds": 1, "server.baseline": False})
    del values["data.device"]
    first = simulated(cli, values, tmp_path / "first")
    assert len(first["nodes"]) > 1
    later = {key: value for key, value in values.items() if key not in FORECAST} | {"model.start": "first"}
    assert simulated(cli, later, tmp_path / "later")["persistence"] == first["persistence"]
    refused = cli("simulate", *(f"--set={k}={json.dumps(v)}" for k, v in (later | {"data.horizon": 5}).items()))
    assert refused.returncode == 2 and "another data.horizon" in refused.stderr


def test_init_finds_the_time_and_takes_windows(cli, told):
    source = told(lines()[::-1])["data.source"]
    config = cli("init", source, "--label", "y", "--device", "device", "--window", 12, "--horizon", "2h").stdout
    assert {'time = "when"', "window = 12", 'horizon = "2h"', 'split = "time"'} <= set(config.splitlines())


def counting(first, step, count=400):
    return [f"d0,{first + step * row},{row % 7},{np.sin(row / 3):.3f}" for row in range(count)]


@pytest.mark.parametrize(("name", "unit"), [("millis", 10**3), ("time_us", 10**6), ("Time [ns]", 10**9)])
def test_a_counter_is_read_in_the_unit_that_its_name_gives(told, name, unit):
    rows = counting(90 * unit, unit // 10)  # in nanoseconds it passes 1e11
    trial = trial_of(told(rows, {"data.window": "1s", "data.horizon": 1}, f"device,{name},x,y"))
    assert (trial.spec.schema.timing.step, len(trial.spec.schema.timing.lags)) == (0.1, 10)
    assert trial.test.sources[0].time[[0, -1]].tolist() == pytest.approx([122, 129.9])


@pytest.mark.parametrize(("name", "step"), [("minutes", 60), ("Time [h]", 3600), ("days_run", 86400)])
def test_longer_units_are_named_too(told, name, step):
    settings = {"data.time": name, "data.window": f"{4 * step}s", "data.horizon": 1}
    trial = trial_of(told(counting(0, 1), settings, f"device,{name},x,y"))
    assert (trial.spec.schema.timing.step, len(trial.spec.schema.timing.lags)) == (pytest.approx(step), 4)


@pytest.mark.parametrize(
    ("rows", "window", "message"),
    [
        (counting(9 * 10**10, 10**8), 4, "column 't' seems to count parts of a second"),
        (counting(0, 100), "2s", "far shorter than the 100 seconds between two rows"),
        (counting(45_000, 0.25), "2d", "longer than the 99.75 seconds that column 't' spans"),
    ],
)
def test_numbers_that_cannot_be_seconds_are_refused(told, rows, window, message):
    with pytest.raises(InputError, match=message):
        trial_of(told(rows, {"data.window": window, "data.time": "t"}, "device,t,x,y"))


def test_a_device_does_not_describe_a_spreadsheets_days_as_seconds(told):
    values = told(counting(45_000, 0.25), {"data.window": "2d"}, "device,time,x,y")
    with pytest.raises(InputError, match="if that column counts hours or days"):
        describe_files(values["data.source"], load_settings(None, values).data)
