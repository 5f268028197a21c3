import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_installed_outside_the_checkout_simulates(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # Borrow the dependencies. Python reads no .pth file in a borrowed folder, so an editable fedtier stays hidden.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    imported = run(python, "-c", "import fedtier; print(fedtier.__file__)", cwd=tmp_path)
    assert Path(imported.strip()).is_relative_to(packages)
    printed = run(home / "bin" / "fedtier", "simulate", "--set", "server.rounds=2", "--out", "run", cwd=tmp_path)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["rounds"] == 2
    assert summary["metrics"]["accuracy"] > 0.5  # chance is 0.1
    assert f"accuracy {summary['metrics']['accuracy']:.1%}" in printed
