"""Users' own losses, optimisers and datasets, through all three tiers."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.utils.data import Dataset, TensorDataset

import fedtier
from fedtier.common.aggregation.verdicts import OUTRANKED
from tests.builders import FULL, PLAIN, blobs, history, model_bytes, network, scalar, targets, train_blobs


class Labelled(fedtier.Task):
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1], reduction="none")

    def metrics(self, model, batch):
        return {"hits": model(batch[0]).argmax(1) == batch[1]}


class Bag(nn.Module):
    """Takes token lists of any length, and a second input."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head, self.drop = nn.EmbeddingBag(9, 4), nn.Linear(5, 3), nn.Dropout(0.1)

    def forward(self, tokens, offsets, age):
        return self.head(torch.cat([self.drop(self.tokens(tokens, offsets)), age[:, None]], 1))


class Notes(Dataset):
    """Dicts with text, a list of varying length, and NumPy's types. The label decides which tokens are likely."""

    def __init__(self, rows, seed):
        self.rows, self.seed = rows, seed

    def __len__(self):
        return self.rows

    def __getitem__(self, i):
        rng = np.random.default_rng([self.seed, i])
        tokens = (3 * (i % 3) + rng.integers(5, size=rng.integers(1, 6))) % 9
        return {"text": " ".join(map(str, tokens)), "age": np.float32(random.random()), "label": i % 3}


class Triage(fedtier.Task):
    def collate(self, rows):
        assert all(type(row["age"]) is np.float32 and type(row["label"]) is int for row in rows)
        tokens = [torch.tensor(list(map(int, row.pop("text").split()))) for row in rows]
        offsets = torch.tensor([0, *map(len, tokens[:-1])]).cumsum(0)
        return super().collate(rows) | {"tokens": torch.cat(tokens), "offsets": offsets}

    def loss(self, model, batch):
        label = batch.pop("label")
        return cross_entropy(model(**batch), label, reduction="none")

    def optimizer(self, parameters):
        return torch.optim.RMSprop(parameters, 0.02)


def triage(out, settings=(), **arguments):
    torch.manual_seed(0)
    given = {"topology.edges": 2, "server.rounds": 3, "client.steps": 5, "client.batch": 8} | dict(settings)
    devices, test, public = [Notes(30, seed) for seed in range(4)], Notes(60, 8), Notes(160, 9)
    return fedtier.simulate(Bag(), devices, test, public, task=Triage(), settings=given, out=out, **arguments)


def own(out, task, settings=(), model=None, train=None):
    given, train = PLAIN | {"topology.devices": 1} | dict(settings), train or [blobs(24, 1)]
    return fedtier.simulate(model or network(), train, blobs(30, 2), task=task, settings=given, out=out, progress=False)


def test_a_task_with_the_built_in_loss_trains_the_same_model_and_reports_its_own_metrics(tmp_path):
    settings = {"server.rounds": 2, "client.steps": 3, "client.batch": 8, "client.momentum": 0.5}
    ours, theirs = own(tmp_path / "a", None, settings), own(tmp_path / "b", Labelled(), settings)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict())
    assert theirs.metrics == pytest.approx({"loss": ours.metrics["loss"], "hits": ours.metrics["accuracy"]})
    assert (tmp_path / "b" / "report.html").exists()


def test_dicts_of_varying_length_train_under_the_default_and_resume_exactly(tmp_path):
    result = triage(tmp_path / "whole")
    assert result.metrics["loss"] < 0.7 and "withheld" not in result.summary
    assert result.summary["verdicts"]["kept"] >= 20 and "rejected" not in result.summary["verdicts"]
    triage(tmp_path / "parts", {"server.rounds": 1})
    triage(tmp_path / "parts")
    assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


@pytest.mark.slow
def test_the_same_task_gives_the_same_model_on_flowers_engine(tmp_path):
    pytest.importorskip("ray")
    on_ray, local = (triage(tmp_path / engine, {"server.rounds": 1}, engine=engine) for engine in ("flower", "local"))
    torch.testing.assert_close(on_ray.state_dict(), local.state_dict())


@pytest.mark.parametrize("kind", ["sign", "ipm", "stall"])
def test_screening_needs_only_the_tasks_loss_to_keep_bad_devices_out(tmp_path, kind):
    result = triage(tmp_path, {"attack.kind": kind, "attack.fraction": 0.5, "topology.edges": 0, "server.rounds": 5})
    tallies = [node["verdicts"] for node in result.summary["nodes"].values()]
    faults = sorted(
        sum(n for said, n in tally.items() if said.startswith("rejected") and OUTRANKED not in said)
        for tally in tallies
    )
    assert result.metrics["loss"] < 0.7 and faults[:2] == [0, 0] and min(faults[2:]) >= 3  # guessing costs 1.1


def test_a_tasks_optimiser_is_used_and_the_schedule_scales_it(tmp_path):
    class Halving(fedtier.Task):
        def loss(self, model, batch):
            return (model(batch[0])[:, 0] - batch[1]).square()

        def optimizer(self, parameters):
            return torch.optim.SGD(parameters, 0.25)

    settings = {"preset": "fedavg", "client.steps": 1, "server.rounds": 2, "client.schedule": "cosine"}
    for edges in (0, 1):
        given, lines = settings | {"topology.edges": edges, "edge.rounds": 1}, []
        out = tmp_path / str(edges)
        result = fedtier.simulate(
            scalar(), [targets(8)], targets(8), task=Halving(), settings=given, out=out, on_round=lines.append
        )
        assert result.state_dict()["weight"].item() == 5  # halfway to 8, and then at half the rate a quarter of the way
        assert [(line["round"], line["train_loss"]) for line in lines] == [(1, 64), (2, 16)]
        assert lines == [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]


class LineSearch(fedtier.Task):
    def loss(self, model, batch):
        label, x = batch.pop(), batch.pop()  # each evaluation must get a whole batch
        return cross_entropy(model(x), label, reduction="none")

    def optimizer(self, parameters):
        return torch.optim.LBFGS(parameters, max_iter=4, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("proximal", [0, 0.5])
def test_an_optimiser_that_needs_a_closure_steps_as_in_a_plain_loop(tmp_path, proximal):
    module, lines = network(), []
    settings = PLAIN | {"client.steps": 2, "client.batch": 24, "client.proximal": proximal}
    result = fedtier.simulate(
        module, [blobs(24, 1)], blobs(30, 2), task=LineSearch(), settings=settings, out=tmp_path, on_round=lines.append
    )
    optimizer, start = LineSearch().optimizer(module.parameters()), parameters_to_vector(module.parameters()).detach()

    def task_loss():
        return LineSearch().loss(module, list(blobs(24, 1).tensors)).mean()

    def closure():
        optimizer.zero_grad()
        loss = task_loss() + proximal / 2 * (parameters_to_vector(module.parameters()) - start).square().sum()
        loss.backward()
        return loss.detach()

    losses = []
    for _ in range(2):
        losses.append(task_loss().item())
        optimizer.step(closure)
    torch.testing.assert_close(result.state_dict(), module.state_dict(), atol=1e-3, rtol=1e-3)
    assert lines[0]["train_loss"] == pytest.approx(np.mean(losses), rel=1e-3)


def test_an_optimiser_that_needs_a_closure_trains_under_the_default(tmp_path):
    settings = {"topology.edges": 2, "server.rounds": 3, "client.steps": 2}
    devices = [blobs(48, seed) for seed in range(4)]
    result = fedtier.simulate(
        network(), devices, blobs(60, 8), blobs(160, 9), task=LineSearch(), settings=settings, out=tmp_path
    )
    assert result.metrics["loss"] < 0.5 and "withheld" not in result.summary  # guessing costs 1.1


class Jittered(Dataset):
    def __init__(self, rows):
        self.rows, self.seen = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        self.seen.append((i, (torch.rand(()).item(), np.random.rand(), random.random())))
        return self.rows[i][0].double().numpy() + sum(self.seen[-1][1]) / 10, int(self.rows[i][1])


@pytest.mark.parametrize("task", [None, Labelled()], ids=["pairs", "own task"])
def test_random_transforms_are_drawn_anew_in_each_epoch_and_follow_the_seed(tmp_path, task):
    class Doubles(nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    models = []
    for name in "ab":
        torch.manual_seed(0)
        rows, settings = Jittered(blobs(6)), {"client.steps": None, "client.epochs": 3, "server.rounds": 2}
        own(tmp_path / name, task, settings, Doubles(4, 3), [rows]) if task else fedtier.simulate(
            Doubles(4, 3), [rows], blobs(9), settings=PLAIN | settings, out=tmp_path / name
        )
        trained = [draws for i, draws in rows.seen[-36:] if i == 0]
        assert all(len(set(column)) == 6 for column in zip(*trained, strict=True))
        models.append(model_bytes(tmp_path / name))
    assert models[0] == models[1]


def test_a_huge_dataset_is_read_only_where_a_batch_needs_it(tmp_path):
    class Huge(Dataset):
        reads = 0

        def __len__(self):
            return 3_000_000

        def __getitem__(self, i):
            Huge.reads += 1
            return torch.full((4,), i % 3.0), torch.tensor(i % 3)

    own(tmp_path, Labelled(), {"topology.devices": 3, "data.public": 0}, train=Huge())
    assert Huge.reads < 2000


def test_bytes_reach_the_model_as_bytes(tmp_path):
    class Pixels(nn.Linear):
        def forward(self, x):
            assert x.dtype == torch.uint8
            return super().forward(x / 255)

    rows = TensorDataset(torch.eye(4, dtype=torch.uint8).repeat(30, 1) * 255, torch.arange(120) % 4)
    settings = {"server.rounds": 3, "topology.devices": 5, "data.public": 40, "client.lr": 0.5}
    assert fedtier.simulate(Pixels(4, 4), rows, rows, settings=settings, out=tmp_path).metrics["accuracy"] == 1


@pytest.mark.parametrize("task", [None, "own"])
def test_a_hugging_face_dataset_works_as_it_is(tmp_path, task):
    datasets = pytest.importorskip("datasets")

    class ByName(fedtier.Task):
        def loss(self, model, batch):
            return cross_entropy(model(batch["x"]), batch["label"], reduction="none")

    def table(rows, seed):
        return datasets.Dataset.from_dict(
            dict(zip(["x", "label"], (t.tolist() for t in blobs(rows, seed).tensors), strict=True))
        )

    settings = {"server.rounds": 2, "topology.devices": 3, "data.dirichlet": 1.0, "data.public": 40}
    result = fedtier.simulate(
        network(), table(200, 0), table(60, 1), task=task and ByName(), settings=settings, out=tmp_path
    )
    assert result.metrics["loss"] < 0.4


class Mean(Labelled):
    def loss(self, model, batch):
        return super().loss(model, batch).mean()


class Optimising(Labelled):
    def __init__(self, lr=0.001):
        self.lr = lr

    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, self.lr)


def test_a_changed_task_is_never_taken_for_a_finished_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, changed = (own(None, Optimising(lr)) for lr in (0.1, 0.1, 0.001))
    assert len({first.out, second.out, changed.out}) == 3 and first.metrics == second.metrics != changed.metrics
    with pytest.raises(fedtier.InputError, match="optimiser's settings differ"):
        own(first.out, Optimising(0.001))


def test_devices_can_be_named_and_a_data_loader_is_not_taken_for_a_dataset(tmp_path):
    assert list(own(tmp_path / "a", None, train={"ward 3": blobs(9)}).summary["nodes"]) == ["ward 3"]
    with pytest.raises(fedtier.InputError, match=r"train\[0\] is a DataLoader.*\.dataset"):
        own(tmp_path / "b", None, train=[torch.utils.data.DataLoader(blobs(9))])


@pytest.mark.parametrize(
    ("task", "settings", "named"),
    [
        (Mean(), {}, r"Mean\.loss gives the shape \(\).*reduction"),
        (fedtier.Task(), {}, "has no method loss"),
        (print, {}, "subclass of fedtier.Task"),
        (Optimising(), {"client.optimizer": "adamw"}, "client.optimizer"),
        (Labelled(), {"data.balance": True}, "data.balance"),
        (Labelled(), {"attack.kind": "label", "attack.fraction": 1.0}, "attack.kind"),
        (None, {"data.drop": ["a"]}, "data.drop"),
        (None, {"data.test": 0.5}, "data.test"),
        (None, {"client.optimizer": "adamw", "client.momentum": 0.9}, "client.momentum"),
    ],
)
def test_what_cannot_work_or_would_have_no_effect_is_refused_before_anything_is_written(
    tmp_path, task, settings, named
):
    with pytest.raises(fedtier.InputError, match=named):
        own(tmp_path / "run", task, settings)
    assert not (tmp_path / "run").exists()


def test_balance_acts_from_python(tmp_path):
    rows = TensorDataset(torch.ones(40, 1), (torch.arange(40) < 4).long())
    for balance, expected in [(True, 0.5), (False, 0.1)]:
        settings = PLAIN | {"client.steps": 200, "data.balance": balance}
        state = fedtier.simulate(
            nn.Linear(1, 2), [rows], rows, settings=settings, out=tmp_path / str(balance)
        ).state_dict()
        assert (state["weight"][:, 0] + state["bias"]).softmax(0)[1] == pytest.approx(expected, abs=0.01)


def test_the_baseline_is_left_out_if_the_settings_say_so_or_if_it_would_cost_much(tmp_path, monkeypatch):
    assert train_blobs(tmp_path / "usual").summary["public_only"]
    assert train_blobs(tmp_path / "off", {"server.baseline": False}).summary["public_only"] is None
    monkeypatch.setattr("fedtier.server.baseline.CHEAP_BASELINE", 0)
    assert train_blobs(tmp_path / "costly").summary["public_only"] is None
    assert train_blobs(tmp_path / "on", {"server.baseline": True}).summary["public_only"]


def test_compare_from_python_returns_what_its_file_holds(tmp_path):
    settings, only = (
        {key: FULL[key] for key in ("topology.devices", "server.rounds")},
        ["default", "pooled", "local-only"],
    )
    found = fedtier.compare(
        network(),
        blobs(96),
        blobs(30, 2),
        blobs(48, 3),
        task=Labelled(),
        settings=settings,
        seeds=2,
        only=only,
        out=tmp_path,
    )
    assert found == json.loads((tmp_path / "comparison.json").read_text())
    assert [(entry["name"], entry["seed"]) for entry in found] == [(name, seed) for seed in (0, 1) for name in only]
    assert all(entry["metrics"]["hits"] > 0.7 for entry in found) and history(tmp_path / "default" / "seed-1")
