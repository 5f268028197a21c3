import pytest

from fedtier.data.files.tables import delimited


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Large files take another way through DuckDB."""
    if request.param == "large":
        monkeypatch.setattr(delimited, "SMALL", 0)
