import random

import pytest
import torch
from torch.utils.data import Dataset

import fedtier
from fedtier.common.task.datasets import rows_of
from fedtier.common.task.fingerprints import fingerprint, full_fingerprint
from fedtier.common.task.spec import TaskSpec
from fedtier.server.identity import identity
from tests.builders import PLAIN, blobs, network
from tests.simulation.test_tasks import Labelled


class Lazy(Dataset):
    def __init__(self, changed=None, jitter=lambda: 0):
        self.rows, self.changed, self.jitter = blobs(300), changed, jitter

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i][0] + (i == self.changed) + self.jitter(), self.rows[i][1]


def train(out, rows, task):
    torch.manual_seed(0)
    return fedtier.simulate(network(), [rows], blobs(30), task=task, settings=PLAIN, out=out, progress=False)


@pytest.mark.parametrize("task", [None, Labelled()], ids=["pairs", "own task"])
def test_a_run_does_not_resume_if_any_row_of_a_lazy_dataset_has_changed(tmp_path, task):
    assert (
        train(tmp_path, Lazy(jitter=random.random), task).metrics
        == train(tmp_path, Lazy(jitter=random.random), task).metrics
    )
    with pytest.raises(fedtier.InputError, match="the devices' rows differ"):
        train(tmp_path, Lazy(changed=1, jitter=random.random), task)  # the sample has the rows 0, 9, 19 and so on


def test_a_transform_with_its_own_generator_does_not_keep_a_run_from_resuming(tmp_path):
    first, second = (train(tmp_path, Lazy(jitter=random.Random(seed).random), None) for seed in range(2))
    assert first.metrics == second.metrics


def test_lazy_pairs_are_recognised_as_release_0_1_knew_them_in_memory():
    lazy, stored = (rows_of(rows, "train", None) for rows in (Lazy(), blobs(300)))
    assert full_fingerprint(TaskSpec((4,), ("0", "1", "2")), lazy) == fingerprint(stored)


def test_a_run_that_release_0_1_began_on_datasets_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # it recorded no data.redact, and always a split
        patch.setattr("fedtier.server.folder.identity", as_released)
        patch.setattr("fedtier.server.folder.differences_from", lambda *_: {})
        first = train(tmp_path, blobs(300), None)
    assert train(tmp_path, Lazy(), None).metrics == first.metrics


def as_released(plan):
    found = identity(plan)
    del found["settings"]["data.redact"]
    return found | {"settings": found["settings"] | {"data.split": "rows"}}
