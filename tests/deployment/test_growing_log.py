from pathlib import Path

from tests.data.trials import counted, save
from tests.deployment.fleet import Deployment


def test_a_growing_log_is_read_once_per_run_and_a_device_that_does_not_fit_stays_out(tmp_path):
    def sensor(name, **others):
        return save(tmp_path / f"{name}.csv", counted(b=range(40)) | others)

    files = {"device-0": sensor("log"), "device-1": sensor("stuck", b=[7] * 40), "device-2": sensor("odd", b="x" * 40)}
    log = Path(files["device-0"])
    log.write_bytes(log.read_bytes() + b"40,ye")
    settings = {"data.public": sensor("public"), "data.test": sensor("test"), "server.rounds": 10**6, "server.wait": 1}
    with Deployment(tmp_path, 0, 3, settings) as fleet:

        def start(name):
            state = ["--state", tmp_path / name, "--edge", fleet.address["server"]]
            fleet.launch(name, ["client", *state, "--data", files[name]])

        fleet.start("server")
        for name in files:
            start(name)
        fleet.said("device-0", "read 40 rows")
        fleet.said("device-1", "column 'b' is constant")
        fleet.said("device-2", "line 2, column 'b': 'x' is among numbers")
        assert fleet.wait("device-2") == 2
        before = fleet.rounds()
        fleet.until(lambda: fleet.rounds() > before + 2)
        assert "last line has no line end" in fleet.log("device-0") and "'x'" not in fleet.log("server")

        fleet.kill("device-0")
        log.write_bytes(log.read_bytes() + b"s,1\r\n41,no,2\r\n")
        start("device-0")
        fleet.said("device-0", "keeping the 40 rows")

        fleet.kill("server")
        fleet.start("server", extra=["--out", tmp_path / "next"])
        fleet.said("device-0", "read 42 rows")
