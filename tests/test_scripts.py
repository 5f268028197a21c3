"""The scripts that install fedtier, and the unit that runs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[1]
OWN_SOURCES = "install --quiet --no-deps torch==2.13.0+cpu"
CPU_INDEX = "install --quiet --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0+cpu"


def install_torch(folder, *, system="Linux", gpus="", installed="", works="*", choice=""):
    """The exit status and the pip installs that were tried. Those that match the pattern `works` succeed."""
    pip = f'shift 2; [ $1 = list ] && exec echo "{installed}"; echo "$*"; case "$*" in {works}) ;; *) exit 1 ;; esac'
    for name, body in {"uname": f"echo {system}", "nvidia-smi": f"echo '{gpus}'", "python": pip}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "constraints.txt").write_text("# A comment.\ntorch==2.13.0\n")
    command = ["/bin/sh", CHECKOUT / "scripts/install-torch.sh", "python", folder / "constraints.txt"]
    environment = {"PATH": f"{folder}:/usr/bin:/bin", "TORCH": choice}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, (0, [OWN_SOURCES])),
        ({"works": "*--index-url*"}, (0, [OWN_SOURCES, CPU_INDEX])),
        ({"works": "nothing"}, (1, [OWN_SOURCES, CPU_INDEX])),
        ({"gpus": "No devices were found"}, (0, [OWN_SOURCES])),
        ({"gpus": "GPU 0: NVIDIA T4"}, (0, [])),
        ({"gpus": "GPU 0: NVIDIA T4", "choice": "cpu"}, (0, [OWN_SOURCES])),
        ({"choice": "default"}, (0, [])),
        ({"choice": "gpu"}, (2, [])),
        ({"system": "Darwin"}, (0, [])),
        ({"installed": "torch==2.13.0+cu130"}, (0, [])),
        ({"installed": "torch==2.9.0+cpu"}, (0, [OWN_SOURCES])),
    ],
    ids=str,
)
def test_the_cpu_build_of_pytorch_is_taken_unless_there_is_a_gpu(tmp_path, machine, expected):
    assert install_torch(tmp_path, **machine) == expected


@pytest.mark.parametrize("target", ["demo", "test", "lowest"])
def test_make_chooses_pytorch_before_pip_can(tmp_path, target):
    command = ["make", "--dry-run", target, f"VENV={tmp_path}/usual", f"LOWEST={tmp_path}/lowest"]
    planned = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    assert planned.index("install-torch.sh") < planned.index("pip install")


def test_every_dependency_is_pinned_to_a_lowest_version_that_it_allows():
    script = CHECKOUT / "scripts/lowest_versions.py"
    pins = dict(line.split("==") for line in subprocess.check_output([sys.executable, script], text=True).split())
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["onnx"]):
        assert f">={pins[needed.name]}" in map(str, needed.specifier)


def test_shell_scripts_keep_their_line_ends_in_a_windows_checkout():
    patterns = [line.split()[0] for line in (CHECKOUT / ".gitattributes").read_text().splitlines() if "eol=lf" in line]
    files = [file for folder in (".ci", "docker", "scripts") for file in (CHECKOUT / folder).iterdir()]
    scripts = [file for file in files if file.is_file() and file.read_bytes().startswith(b"#!")]
    assert scripts and all(any(script.match(pattern) for pattern in patterns) for script in scripts)


def test_the_unit_hides_neither_the_gpu_nor_a_python_in_a_home_folder():
    lines = (CHECKOUT / "docker/fedtier-client.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    assert not {"PrivateDevices", "ProtectClock", "DevicePolicy", "DeviceAllow"} & unit.keys()
    assert unit["ProtectHome"] == "read-only" and "video" in unit["SupplementaryGroups"]
    assert "--stay" in unit["ExecStart"]  # without which missing rows end it for good
