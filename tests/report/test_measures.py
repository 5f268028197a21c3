import pytest

from fedtier.report.measures import ACCURACY, LOSS, RMSE, headline


@pytest.mark.parametrize(
    ("measure", "value", "text"),
    [
        (ACCURACY, 0.012, "+1.2"),
        (ACCURACY, -0.0003, "−0.03"),
        (ACCURACY, -1e-16, "0"),
        (RMSE, -0.0003, "−0.0003"),
        (RMSE, 0.0, "0"),
    ],
)
def test_a_small_difference_is_never_a_signed_zero(measure, value, text):
    assert measure.difference(value) == text


def test_the_share_of_alarms_is_in_per_cent():
    assert headline({"loss": 0.5, "alarms": 0.02363}, LOSS) == "loss 0.5, alarms 2.4%"
