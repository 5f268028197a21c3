"""Prints pip constraints that pin each of the product's dependencies to the lowest version that is allowed."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["onnx"]:
    if not (bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)):
        raise SystemExit(f"pyproject.toml gives {requirement!r} no lower bound. Write it as NAME>=VERSION.")
    print(f"{bound[1]}=={bound[2]}")
