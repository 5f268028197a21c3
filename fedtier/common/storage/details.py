"""What a run's page needs beyond its history, as the server keeps it in RUN/details.json."""

from typing import Any, Literal

import msgspec

from fedtier.common.privacy.guarantee import Guarantee

DETAILS_FILE = "details.json"
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)

Metrics = dict[str, float | dict[str, float] | None]  # a dict is by class, and None stands for what is not finite
MeasureName = Literal["accuracy", "balanced_accuracy", "rmse", "roc_auc", "loss"]


class Band(msgspec.Struct, frozen=True):
    """Test rows with neighbouring labels."""

    label: float  # their median
    predicted: tuple[float, float, float, float, float]  # at QUANTILES


class Errors(msgspec.Struct, frozen=True):
    """Prediction minus label on the test rows, in the label's units."""

    bias: float  # their mean
    median: float  # of their sizes
    borders: list[float]  # of a histogram's bins. The outermost two also take what lies beyond
    counts: list[int]
    bands: list[Band]

    def __post_init__(self) -> None:
        if len(self.borders) != len(self.counts) + 1:
            raise ValueError("the histogram's borders do not fit its counts")


class Curve(msgspec.Struct, frozen=True):
    """Precision against recall, for two classes and for anomalies with a label."""

    positive: str  # the class that an alarm stands for
    share: float  # of the rows that are positive, which is the precision of guessing
    points: list[tuple[float, float]]  # (recall, precision)


class Details(msgspec.Struct, frozen=True):
    settings: dict[str, Any] = {}  # those that may change from start to start, and so are not in run.json
    parameters: int = 0
    label: str = "label"
    measure: MeasureName = "accuracy"  # what a run is judged by
    public_rows: int = 0
    test_rows: int = 0
    by_devices: bool = False  # there are no test rows, so the metrics are of rows that the devices hold out
    from_python: bool = False  # the data was given as datasets, so `data.source` says nothing
    public_only: Metrics | None = None  # the metrics of a model trained on the public rows alone
    persistence: Metrics | None = None  # a forecast's metrics if the last known label were predicted
    errors: Errors | None = None  # for regression
    curve: Curve | None = None  # of the final model
    privacy: Guarantee | None = None  # after the last round
    warnings: list[str] = []  # that were logged since the run was last started

    @property
    def rounds(self) -> int | None:
        """The number of rounds that are planned."""
        rounds = self.settings.get("server.rounds")
        return rounds if isinstance(rounds, int) else None
