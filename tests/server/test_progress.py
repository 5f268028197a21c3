from fedtier.server.progress import describe
from tests.builders import targets, train_scalar


def test_a_name_that_an_edge_reports_missing_cannot_steer_the_terminal(tmp_path):
    summary = train_scalar(tmp_path, [targets(1)]).summary | {"missing": ["a\x1b[2J\nb"]}
    assert "missing   a\\x1b[2J\\nb" in describe(summary, tmp_path).splitlines()
