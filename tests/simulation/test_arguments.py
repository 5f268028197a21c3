"""What researchers hand to `simulate`: unusual things that must work, and ordinary mistakes that must be named."""

import pytest
import torch
from flwr.client import NumPyClient
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.cli.redaction import redacted_error
from tests.builders import FULL, PLAIN, blobs, scalar, targets, train_scalar, weight


class Squared(fedtier.Task):
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]) ** 2


def task(**methods):
    return type("Mine", (Squared,), methods)()


def run(out, task, model=None, train=None, test=None, settings=(), **more):
    model, train, test = model or scalar(), train or [targets(8)], targets(8, 40) if test is None else test
    return fedtier.simulate(model, train, test, task=task, settings=PLAIN | dict(settings), out=out, **more)


@pytest.mark.parametrize(
    ("rows", "collate"),
    [
        (lambda value: torch.full((3, 1), value), lambda rows: torch.cat(rows)),
        (lambda value: list(torch.full((3, 1), value)), lambda rows: torch.cat(rows)),
        (lambda value: [str(value)] * 3, lambda rows: torch.tensor(list(map(float, rows)))),
        (lambda value: [[value, 0]] * 3, lambda rows: torch.tensor(rows)[:, 0]),
    ],
    ids=["a tensor", "tensors", "texts", "lists"],
)
def test_datasets_whose_rows_are_no_tuples_are_told_from_rows(tmp_path, rows, collate):
    own = task(collate=lambda self, rows: (torch.ones(len(rows), 1), collate(rows)))
    several = run(tmp_path / "several", own, train=[rows(2.0), rows(6.0)], test=rows(4.0))
    assert (len(several.summary["nodes"]), weight(several)) == (2, 2)
    one = run(tmp_path / "one", own, train=list(rows(6.0)), test=rows(4.0), settings={"topology.devices": 3})
    assert (len(one.summary["nodes"]), weight(one)) == (3, 3)


def test_a_float64_model_trains_on_float64_rows_and_predicts(tmp_path):
    def rows(count, seed):
        x = blobs(count, seed).tensors[0].double()
        return TensorDataset(x, x[:, 0])

    torch.manual_seed(0)
    model, settings = nn.Linear(4, 1).double(), FULL | {"preset": "default", "client.l1": 1e-5, "client.steps": 10}
    result = fedtier.simulate(
        model, rows(96, 1), rows(30, 2), rows(48, 3), task=Squared(), settings=settings, out=tmp_path
    )
    assert result.metrics["loss"] < 0.01 and result.state_dict()["weight"].dtype == torch.float64
    assert fedtier.load(tmp_path, model).predict([[2.0, 0, 0, 0]]) == [[pytest.approx(2, abs=0.2)]]


def test_predict_takes_the_dicts_that_the_dataset_had(tmp_path):
    rows = [{"x": torch.ones(1), "label": 8.0}] * 4
    run(tmp_path, None, train=[rows], test=rows)
    assert fedtier.load(tmp_path, scalar()).predict([rows[0], {"x": [2.0]}]) == [4, 8]


class Adding(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}


def test_clients_can_be_named_and_take_no_proximal_term(tmp_path):
    given = {"clients": {"north": Adding(), "south": Adding()}, "test": targets(0)}
    result = fedtier.simulate(scalar(), **given, settings=PLAIN, out=tmp_path / "a")
    assert (list(result.summary["nodes"]), weight(result)) == (["north", "south"], 1)
    with pytest.raises(fedtier.InputError, match=r"client\.proximal"):
        fedtier.simulate(scalar(), **given, settings=PLAIN | {"client.proximal": 0.1}, out=tmp_path / "b")


def test_data_task_must_agree_with_the_labels(tmp_path):
    assert weight(train_scalar(tmp_path / "a", [targets(8)], {"data.task": "regression"})) == 4
    with pytest.raises(fedtier.InputError, match="labels are whole numbers"):
        train_scalar(tmp_path / "b", [targets(8)], {"data.task": "classification"})
    with pytest.raises(fedtier.InputError, match="cannot apply to the built-in digits"):
        fedtier.simulate(settings={"data.task": "regression"}, out=tmp_path / "c")


OTHER = scalar()


class Noting(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


class Complex(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0j).real


@pytest.mark.parametrize(
    ("own", "more", "named"),
    [
        (task(loss=lambda self, model, batch: OTHER(batch[0])), {}, "Call the model that it is given"),
        (task(optimizer=lambda self, _: torch.optim.Adam(OTHER.parameters())), {}, "has other parameters"),
        (task(optimizer=lambda self, given: (torch.optim.Adam(given), None)), {}, "optimizer gives a tuple"),
        (task(metrics=lambda *_: None), {}, "metrics gives a NoneType"),
        (task(loss=lambda self, model, batch: batch[2]), {}, r"in <lambda> \(test_arguments.py, line \d+\): Index"),
        (Squared(), {"test": [(torch.ones(1).double(), 0.0)]}, "make the rows float32"),
        (Squared(), {"test": [(torch.ones(1), 0.0), (torch.ones(2), 0.0)]}, "a method collate"),
        (Squared(), {"model": Noting(1, 1)}, "_extra_state .* is no tensor"),
        (Squared(), {"model": Complex(1, 1, dtype=torch.complex64)}, "weight is complex"),
        (Squared(), {"on_round": "log.txt"}, "on_round is a str"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, own, more, named):
    with pytest.raises(fedtier.InputError, match=named):
        run(tmp_path / "run", own, **more)
    assert not (tmp_path / "run").exists()


def test_a_metric_that_only_some_batches_have_is_named(tmp_path):
    own = task(metrics=lambda self, model, batch: {"rare": batch[1]} if len(batch[1]) == 8 else {})
    with pytest.raises(fedtier.InputError, match="'rare' for some batches only"):
        run(tmp_path, own)


def test_a_data_frame_is_not_taken_for_a_dataset(tmp_path):
    with pytest.raises(fedtier.InputError, match="to_dict"):
        run(tmp_path, Squared(), test=pytest.importorskip("pandas").DataFrame({"x": [1.0]}))


def test_a_streamed_hugging_face_dataset_gives_tensors_too(tmp_path):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": [[1.0]] * 4, "y": [8.0] * 4}).to_iterable_dataset()
    own = task(loss=lambda self, model, batch: (model(batch["x"])[:, 0] - batch["y"]) ** 2)
    assert weight(run(tmp_path, own, train=[rows], test=rows)) == 4


@pytest.mark.parametrize("bad", [0, 1], ids=["while it is checked", "while it trains"])
def test_a_row_that_cannot_be_read_is_named_and_kept_out_of_the_json_log(tmp_path, bad):
    class Scans(torch.utils.data.Dataset):
        def __len__(self):
            return 99

        def __getitem__(self, row):
            if row == bad:
                raise OSError("quill.png is truncated")
            return torch.ones(1), torch.tensor(8.0)

    with pytest.raises(fedtier.InputError, match=f"row {bad} of a Scans .* is truncated") as raised:
        run(tmp_path, Squared(), train=[Scans()], settings={"client.batch": 99})
    assert "quill" not in redacted_error(raised.value)


def test_an_unclear_label_under_an_own_task_gets_a_remedy_that_can_be_followed(tmp_path):
    (tmp_path / "a.csv").write_text("a,label\n" + "".join(f"{i / 7},{i % 30}\n" for i in range(900)))
    with pytest.raises(fedtier.InputError, match=r"classes or amounts.*data\.loader"):
        fedtier.simulate(task=Squared(), settings={"data.source": tmp_path / "a.csv"}, out=tmp_path / "run")
