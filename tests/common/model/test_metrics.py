import pytest
import torch
from sklearn import metrics as reference

from fedtier.common.model.metrics import evaluate
from fedtier.common.model.model import Model
from fedtier.common.model.outputs import outputs_of_each
from fedtier.common.task.examples import Examples
from fedtier.common.task.spec import TaskSpec
from tests.builders import blobs, network, scalar


def quality(model, weights, rows):
    return model.task.qualities(outputs_of_each(model, [weights], rows.x), rows.y, model.spec.row_weights(rows.y))[0]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("classes", [(0, 0, 0, 1, 2), (0, 2)], ids=["skewed", "a class absent"])
def test_classification_metrics_equal_those_of_scikit_learn(classes):
    x, y = blobs(200, classes=classes).tensors
    probabilities = network()(x).detach().double().softmax(1)
    predicted, present = probabilities.argmax(1), sorted(set(classes))
    model = Model(network(), TaskSpec((4,), ("a", "b", "c")))
    found = evaluate(model, model.initial, Examples(x, y))

    recall = reference.recall_score(y, predicted, labels=present, average=None)
    precision = reference.precision_score(y, predicted, labels=[0, 1, 2], average=None, zero_division=0)
    assert found["loss"] == pytest.approx(reference.log_loss(y, probabilities, labels=[0, 1, 2]))
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(y, predicted))
    assert found["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(y, predicted))
    assert found["recall"] == pytest.approx({"abc"[c]: r for c, r in zip(present, recall, strict=True)})
    assert found["precision"] == pytest.approx(dict(zip("abc", precision, strict=True)))
    assert quality(model, model.initial, Examples(x, y)) == found["accuracy"]


def test_regression_metrics_equal_those_of_scikit_learn():
    x, noise = torch.randn(2, 50, generator=torch.Generator().manual_seed(0))
    y, predicted = 3 * x + noise, 2 * x
    model = Model(scalar(2), TaskSpec((1,), ()))
    assert evaluate(model, model.initial, Examples(x[:, None], y)) == pytest.approx(
        {
            "loss": reference.mean_squared_error(y, predicted),
            "rmse": reference.root_mean_squared_error(y, predicted),
            "mae": reference.mean_absolute_error(y, predicted),
            "r2": reference.r2_score(y, predicted),
        },
        rel=1e-5,
    )
