from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from tests.builders import PLAIN, blobs, network
from tests.ward import SETTINGS, rows_of, succeed, train, ward, write


def by_command(cli, columns):
    write("new.csv", columns)
    return [row["prediction"] for row in rows_of(succeed(cli, "predict", "run", "new.csv").stdout)]


def records(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


@pytest.fixture
def amounts(cli):
    """A regression, whose predictions move with every cell."""
    write("ward.csv", ward())
    train(cli, SETTINGS | {"data.label": "pulse"})
    return fedtier.load("run")


def test_rows_in_any_form_get_the_commands_predictions(cli, amounts):
    columns = ward(50)
    expected = pytest.approx(list(map(float, by_command(cli, columns))), rel=1e-6)
    texts = rows_of(Path("new.csv").read_text())
    moments, east = columns["seen"].astype(datetime), timezone(timedelta(hours=2))
    typed = columns | {
        "sugar": [None if value == -999 else Decimal(str(value)) for value in columns["sugar"]],
        "kind": [float(value or "nan") for value in columns["kind"]],
        "seen": [moment.replace(tzinfo=UTC).astimezone(east) for moment in moments],
    }
    european = columns | {
        "sugar": [" NA" if value == -999 else str(value).replace(".", ",") for value in columns["sugar"]],
        "seen": [f"{moment:%d/%m/%Y %H:%M:%S}" for moment in moments],
    }
    shouted = [{f" {k.upper()}" if i % 2 else k: v for k, v in row.items()} for i, row in enumerate(texts)]
    for rows in (records(columns), texts, records(typed), records(european), shouted, iter(texts)):
        assert amounts.predict(rows) == expected
    assert [amounts.predict([row])[0] for row in records(typed)] == expected
    assert amounts.predict([]) == []


def test_a_dataframe_gets_the_commands_predictions(cli, amounts):
    pandas = pytest.importorskip("pandas")
    columns = ward(50)
    columns["seen"] = ["", *columns["seen"][1:]]
    expected = pytest.approx(list(map(float, by_command(cli, columns))), rel=1e-6)
    plain = pandas.read_csv("new.csv")
    parsed = plain.assign(seen=pandas.to_datetime(plain["seen"]), diet=plain["diet"].astype("category"))
    zoned = parsed.assign(seen=parsed["seen"].dt.tz_localize("UTC").dt.tz_convert(timezone(timedelta(hours=9))))
    for frame in (plain, parsed, zoned, parsed.convert_dtypes().set_index(plain.index[::-1])):
        assert amounts.predict(frame) == amounts.predict(frame.to_dict("records")) == expected
    assert amounts.predict(plain[:0]) == []


def test_a_decimal_comma_in_another_column_settles_a_number_as_in_a_file(cli, amounts):
    columns = ward(2) | {"sugar": ["5,125", "4,750"], "pulse": ["70,5", "60"]}
    assert amounts.predict(records(columns)) == pytest.approx(list(map(float, by_command(cli, columns))))


def test_classes_are_spelt_as_the_labels_and_bad_rows_are_named(cli, metrics):
    model, rows = fedtier.load(Path("run")), records(ward(60))
    assert model.predict(rows) == by_command(cli, ward(60)) and set(model.predict(rows)) == {"Ill", "well"}
    short = {name: value for name, value in rows[0].items() if name != "sugar"}
    for bad, message in [
        ([short], "rows has no column 'sugar'"),
        ([rows[0], short], r"rows\[1\] has no 'sugar'"),
        ([rows[0], rows[0] | {"pulse": "high"}], r"rows\[1\], column 'pulse': 'high'"),
        ([rows[0] | {"pulse": [1]}], "one value for each row"),
        ([rows[0] | {"seen": 5}], "holds numbers, not dates"),
        ([rows[0] | {"seen": "01/02/2024"}], "day or the month first"),
        ([rows[0] | {"seen": "2024-02-30"}], "2024-02-30"),
        ([rows[0] | {" pulse": 1}], "both called"),
        (rows[0], "a list of dicts"),
        (np.zeros((2, 5)), "a list of dicts"),
    ]:
        with pytest.raises(fedtier.InputError, match=message):
            model.predict(bad)


@pytest.mark.parametrize(("shape", "kind"), [((6, 6), np.uint8), ((2, 5), np.float64), ((3,), np.float64)])
def test_arrays_and_tensors_get_the_commands_predictions(cli, shape, kind):
    x = np.random.default_rng(0).uniform(0, 255, (300, *shape)).astype(kind)
    np.savez("a.npz", x=x, label=x.reshape(300, -1).mean(1))
    train(cli, {"data.source": "a.npz"})
    expected = [float(row["prediction"]) for row in rows_of(succeed(cli, "predict", "run", "a.npz").stdout)]
    model = fedtier.load("run")
    for rows in (x, torch.tensor(x), *([x.tolist(), list(torch.tensor(x))] if len(shape) > 1 else [])):
        assert model.predict(rows) == pytest.approx(expected, rel=1e-6)
    for bad in (x[:, :1], [{"a": 1}], *([x * np.nan] if len(shape) > 1 else []), *[x / 255] * (kind == np.uint8)):
        with pytest.raises(fedtier.InputError):
            model.predict(bad)


def test_a_run_from_python_takes_its_module_and_leaves_it_unchanged(tmp_path):
    module, (x, y) = network(nn.Dropout(0.5)), blobs(60, 2).tensors
    result = fedtier.simulate(module, [blobs(30)], TensorDataset(x, y), settings=PLAIN, out=tmp_path)
    right = np.equal(fedtier.load(tmp_path, model=module).predict(x), y.numpy())
    assert right.mean() == result.metrics["accuracy"]
    torch.testing.assert_close(module.state_dict(), network(nn.Dropout(0.5)).state_dict())
    for model, message in [(None, "model=module"), (nn.Linear(1, 1), "do not fit"), (network, "torch.nn.Module")]:
        with pytest.raises(fedtier.InputError, match=message):
            fedtier.load(tmp_path, model=model)


def test_under_a_task_that_leaves_the_outputs_open_they_are_the_prediction(tmp_path):
    class Small(fedtier.Task):
        def loss(self, model, batch):
            return model(batch[0]).square().sum(1)

    module, x = network(), blobs(40).tensors[0]
    result = fedtier.simulate(module, [blobs(30)], blobs(9), task=Small(), settings=PLAIN, out=tmp_path)
    model = fedtier.load(tmp_path, model=module)
    module.load_state_dict(result.state_dict())
    torch.testing.assert_close(torch.tensor(model.predict(x.double().numpy())), module(x))
    with pytest.raises(fedtier.InputError, match=r"shape \(2, 9\)"):
        model.predict(np.zeros((2, 9)))
