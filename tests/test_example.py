import re

from tests.flower_runtime import CHECKOUT, superlink


def test_ordinary_clients_learn_under_the_server_strategy(tmp_path):
    with superlink(tmp_path) as flwr_run:
        output = flwr_run(CHECKOUT / "examples/flower_app")
    accuracy = re.search(r"test accuracy: ([\d.]+)", output)
    assert accuracy, output
    assert float(accuracy[1]) > 0.8
    assert re.search(r"last round's verdicts: .*'kept': [12]", output)
