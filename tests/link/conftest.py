import pytest

from tests.deployment.fleet import set_constants, until
from tests.link.wires import Wires


@pytest.fixture
def wires(tmp_path):
    with Wires(tmp_path) as wires:
        yield wires


@pytest.fixture
def hurried(monkeypatch):
    """Silence is noticed after 1.6 s, and a node is given up after 1 s."""
    set_constants({"QUICKEST_BEAT": 0.1, "ENGAGED_BEAT": 0.2, "GRACE": 1.5, "PATIENCE": 1.0}, monkeypatch.setattr)


@pytest.fixture
def logged(caplog):
    """Waits for a line that has all the given words."""

    def wait(*words):
        lines = lambda: [line for line in caplog.messages if all(word in line for word in words)]  # noqa: E731
        return until(lines, 20, lambda: caplog.text)

    return wait
