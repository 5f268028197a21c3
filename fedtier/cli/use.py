"""`fedtier predict`, `evaluate` and `export`: a trained model put to use."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedtier.common.errors import InputError

if TYPE_CHECKING:
    from fedtier.common.model.model import Model

Run = Annotated[Path, typer.Argument(help="A run's folder, or a device's --state.", show_default=False)]
File = Annotated[str, typer.Argument(help="A table, an .npz file, or a folder of images.", show_default=False)]
Code = Annotated[
    str | None,
    typer.Option(
        "--model",
        envvar="FEDTIER_MODEL",
        metavar="MODULE:FUNCTION",
        help="The code of a model of your own, if it is no longer where the run found it.",
    ),
]


def _model(run: Path, code: str | None) -> "Model":
    if code is not None and ":" not in code:
        raise InputError(f"--model {code!r} names no function. Write module:function.")
    from fedtier.common.model.saved import load_saved

    return load_saved(run).model(code)


def predict(
    run: Run,
    file: File,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", envvar="FEDTIER_PROBABILITIES", help="Add a column for each class.")
    ] = False,
    code: Code = None,
) -> None:
    """Print FILE as CSV, with its columns and row order, plus `prediction`."""
    from fedtier.serving import prediction

    prediction.predict(_model(run, code), file, sys.stdout, with_probabilities=probabilities)


def evaluate(run: Run, file: File, code: Code = None) -> None:
    """Print the model's metrics on the labelled rows of FILE, as JSON."""
    from fedtier.common.storage.files import as_json
    from fedtier.serving.prediction import score

    print(as_json(score(_model(run, code), file)).decode(), end="")


def export(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
    code: Code = None,
) -> None:
    """Write the model with its preprocessing as ONNX, once ONNX Runtime has given the same answers."""
    if absent := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise InputError(f"export needs {', '.join(absent)}. Install fedtier with its extra: fedtier[onnx].")
    from fedtier.serving import export as exporting

    exporting.export(_model(run, code), file)
    print(f"wrote {file}, checked against ONNX Runtime")
