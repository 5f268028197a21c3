import pytest

from fedtier.common.config.settings import Data
from fedtier.common.errors import InputError
from fedtier.data.admission import with_fitting_files
from tests.data.trials import save, trial_of


@pytest.mark.parametrize("files", [2, 3, 7])
@pytest.mark.parametrize(
    ("header", "label"),
    [("hour,Temp (S/N 208{}),state", "state"), ("hour,wind,Temp {}", "Temp 0"), ("Temp {0},Wind {0},state", "state")],
)
def test_the_names_that_differ_between_devices_are_shown(tmp_path, header, label, files):
    for number in range(files):
        (tmp_path / f"{number}.csv").write_text(header.format(number) + "\n1,2,3\n")
    with pytest.raises(InputError) as refusal:
        with_fitting_files(Data(source=str(tmp_path), label=label), None, len)
    message = refusal.value.problems[0]
    assert all(repr(name) in message for n in (0, 1) for name in header.format(n).split(",") if "Temp" in name)
    assert "'hour'" not in message and "'state'" not in message


def test_columns_with_a_serial_number_may_be_dropped(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.csv").write_text(f"hour,Temp 208{number},state\n1,2,3\n")
    data = Data(source=str(tmp_path), label="state", drop=[f"Temp 208{number}" for number in range(3)])
    assert with_fitting_files(data, None, len) == 3


def test_sites_that_differ_by_punctuation_are_named(caplog):
    columns = {"bed": [*"abcdef"] * 20, "region": ["EU", "EU.", "US"] * 40, "x": [n / 7 for n in range(120)]}
    trial_of(source=save("rows.csv", columns | {"label": ["a"] * 60 + ["b"] * 60}), device="bed", site="region")
    assert "'EU' and 'EU.'" in caplog.text
