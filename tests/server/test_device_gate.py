import math

import pytest

from fedtier.common.protocol.scores import Parts
from fedtier.common.task.sums import Sums
from fedtier.server.device_gate import objection
from tests.common.task.test_sums import counted

MANY = 10**9


def amounts(loss, rows=40, label=0.0):
    return Sums(rows, {"loss": loss * rows, "|e|": rows, "y": label * rows, "y²": (1 + label * label) * rows})


GOOD, CONSTANT = counted([27, 9], [30, 10], 0.3), counted([30, 0], [30, 10], 0.57)
LIES = [
    counted([MANY, MANY], [MANY, MANY], 0),
    counted([0, MANY], [0, MANY], 0),
    counted([0, 0], [MANY, MANY], 1e300),
    counted([0, 0], [0, MANY], math.nan),
]
LIES_OF_AMOUNTS = [amounts(0, MANY), amounts(0, MANY, 1e100), amounts(math.inf, MANY)]


def judged(ours, first=(), has_start=False):
    found = ({str(name): Parts(sums, sums) for name, sums in enumerate(each)} for each in (ours, first))
    return objection(*found, has_start=has_start)


@pytest.mark.parametrize("honest", [2, 3, 9])
@pytest.mark.parametrize(
    ("good", "bad", "lie"),
    [(GOOD, CONSTANT, lie) for lie in LIES] + [(amounts(0.2), amounts(1.1), lie) for lie in LIES_OF_AMOUNTS],
)
def test_a_liar_neither_withholds_a_good_model_nor_delivers_a_useless_one(honest, good, bad, lie):
    assert judged([good] * honest + [lie]) is None
    assert "no better than guessing" in judged([bad] * honest + [lie])


def test_the_reason_gives_the_fleets_figures():
    assert judged([CONSTANT] * 3) == (
        "it is no better than guessing on the devices' 120 held-out rows "
        "(balanced accuracy 50.0% against 50.0%, loss 0.57 against 0.5623)"
    )


def test_devices_with_one_class_each_judge_together():
    right, wrong = [counted([40, 0], [40, 0]), counted([0, 40], [0, 40])], counted([0, 0], [0, 40], 2)
    assert judged(right * 2) is None
    assert judged([right[0], right[0], right[0], wrong, wrong])


def test_the_reported_rows_do_not_decide_if_there_are_enough_steering_rows():
    assert objection({name: Parts(CONSTANT, GOOD) for name in "abc"}, {}, has_start=False) is None
    assert objection({name: Parts(GOOD, CONSTANT) for name in "abc"}, {}, has_start=False)


@pytest.mark.parametrize(("loss", "worse"), [(0.105, False), (0.3, True)])
def test_a_model_must_not_be_clearly_worse_than_its_start_whatever_one_device_says(loss, worse):
    lie, lie_of_start = (amounts(0), amounts(1e9)) if worse else (amounts(1e9), amounts(0))
    found = judged([amounts(loss)] * 3 + [lie], [amounts(0.1)] * 3 + [lie_of_start], has_start=True)
    assert ("worse than model.start" in (found or "")) == bool(found) == worse


def test_under_a_users_task_the_model_must_be_better_than_before_training():
    low, high = ([Sums(40, {"loss": loss})] * 3 for loss in (-9.0, 5.0))
    assert judged(low, high) is None
    assert "no better than before training" in judged(high, high)
