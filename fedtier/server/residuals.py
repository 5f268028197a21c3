"""Where a regression errs on the test rows, summed up so that a page can show it without the rows."""

import numpy as np

from fedtier.common.compression.update import Weights
from fedtier.common.model.metrics import outputs_and_labels
from fedtier.common.model.model import Model
from fedtier.common.storage.details import QUANTILES, Band, Errors
from fedtier.common.task.examples import Rows

BINS = 25  # odd, so that one is centred on no error
SHOWN = 0.99  # share of the errors that the bins span: one wild row must not flatten the rest
MOST_BANDS, BAND_ROWS = 12, 10


def errors_of(model: Model, weights: Weights, rows: Rows) -> Errors | None:
    """None if a prediction is not finite."""
    spec, (outputs, y) = model.spec, outputs_and_labels(model, weights, rows)
    predicted, labels = (spec.centre + spec.scale * values.double().numpy() for values in (outputs[:, 0], y))
    if not np.isfinite(errors := predicted - labels).all():
        return None
    reach = float(np.quantile(abs(errors), SHOWN)) or spec.scale
    counts, borders = np.histogram(errors.clip(-reach, reach), BINS, (-reach, reach))
    groups = np.array_split(labels.argsort(kind="stable"), min(MOST_BANDS, max(1, len(labels) // BAND_ROWS)))
    bands = [Band(float(np.median(labels[g])), tuple(np.quantile(predicted[g], QUANTILES).tolist())) for g in groups]
    return Errors(float(errors.mean()), float(np.median(abs(errors))), borders.tolist(), counts.tolist(), bands)
