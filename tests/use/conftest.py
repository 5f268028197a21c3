import pytest

from tests.use.ward import train, ward, write


@pytest.fixture
def metrics(cli):
    """Of `run`, trained on ward.csv as trial.toml says."""
    write("ward.csv", ward())
    return train(cli)
