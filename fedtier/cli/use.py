"""`fedtier predict`, `evaluate` and `export`: a trained model put to use."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedtier.common.errors import InputError

if TYPE_CHECKING:
    from fedtier.common.model.saved import Saved

Run = Annotated[Path, typer.Argument(help="A run's folder, a device's --state, or a model file.", show_default=False)]
File = Annotated[
    str, typer.Argument(help="A table, an .npz file, a folder of images, or a path for the loader.", show_default=False)
]
Code = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODULE:FUNCTION",
        help="The code of a model of your own, if it is no longer where the run found it.",
    ),
]
Loader = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="What reads FILE, in place of the run's data.loader.")
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="T",
        help="Raise an alarm from this anomaly score, or predict the positive class from this probability.",
        show_default="the model's own",
    ),
]
OwnTask = Annotated[
    str | None, typer.Option(metavar="MODULE:CLASS", help="The code of a task of your own, if the run cannot find it.")
]


def _saved(run: Path, **code: str | None) -> "Saved":
    """`code` has the options that name code."""
    if problems := [
        f"--{option} {name!r} names no code. Write module:{'Class' if option == 'task' else 'function'}."
        for option, name in code.items()
        if name is not None and ":" not in name
    ]:
        raise InputError(*problems)
    from fedtier.common.model.saved import load_for_use

    return load_for_use(run)


def predict(
    run: Run,
    file: File,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each class.")] = False,
    threshold: Threshold = None,
    code: Code = None,
    loader: Loader = None,
) -> None:
    """Print FILE as CSV, with its columns and row order, plus `prediction` and, for anomalies, `score`.

    With - as FILE, answer each line of standard input as it comes.
    """
    from fedtier.serving import prediction

    saved = _saved(run, model=code, loader=loader).with_threshold(threshold)
    prediction.predict(saved, file, sys.stdout, with_probabilities=probabilities, model=code, loader=loader)


def evaluate(
    run: Run, file: File, threshold: Threshold = None, code: Code = None, task: OwnTask = None, loader: Loader = None
) -> None:
    """Print the model's metrics on the labelled rows of FILE, as JSON."""
    from fedtier.common.storage.files import as_json
    from fedtier.serving.evaluation import score

    saved = _saved(run, model=code, task=task, loader=loader).with_threshold(threshold)
    print(as_json(score(saved, file, model=code, task=task, loader=loader)).decode(), end="")


def export(
    run: Run,
    file: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
    threshold: Threshold = None,
    code: Code = None,
) -> None:
    """Write the model with its preprocessing as ONNX, once ONNX Runtime has given the same answers."""
    if absent := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise InputError(f"export needs {', '.join(absent)}. Install fedtier with its extra: fedtier[onnx].")
    from fedtier.serving import export as exporting
    from fedtier.serving.modules import model_of

    saved = _saved(run, model=code).with_threshold(threshold)
    exporting.export(model_of(saved, code), file, saved.threshold)
    print(f"wrote {file}, checked against ONNX Runtime")
