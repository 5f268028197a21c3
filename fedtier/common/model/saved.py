"""model.safetensors: a plain `state_dict`, with what it takes to use it in the file's own header."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import safetensors

from fedtier.common.config.importing import names_code
from fedtier.common.errors import InputError
from fedtier.common.install import need_full_install
from fedtier.common.model.tensor_file import tensor_file
from fedtier.common.runtime.arrays import Array, loaded_torch, type_name
from fedtier.common.storage.content import Content, Pieces, hashed
from fedtier.common.storage.files import write_atomically
from fedtier.common.task.fingerprints import digest_of
from fedtier.common.task.spec import TaskSpec

if TYPE_CHECKING:  # a prediction has no time to import these
    from torch import nn

    from fedtier.common.compression.update import Weights
    from fedtier.common.config.settings import Data
    from fedtier.common.model.abstract import AbstractModel
    from fedtier.common.model.networks.built_in import Named

MODEL_FILE = "model.safetensors"
PREVIOUS_FILE = "model.previous.safetensors"  # on a device
PERSONAL_FILE = "personal-{}.safetensors"  # on a device, with the digest of the shared model that it was made of
CODE_FILE = "code.json"
FORMAT = 2  # adds users' tasks, inputs in bytes and the notation of files. Any other model is still written as 1
# The card's last field. It is no entry of the header, since safetensors writes several in a random order.
_CHECKSUM = re.compile(r',"checksum":"([^"]*)"}$')
_TORCH_TYPES = ("BF16", "F8", "F4", "C")  # how the names of those begin that NumPy may not read


class Card(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    source: str
    hidden: list[int] | None
    spec: TaskSpec = msgspec.field(name="task")
    threshold: float | None = None  # the score, or the positive class's probability, from which a row raises an alarm
    partial: bool = False  # it is of no use without a device's local statistics


class Code(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where this machine's own CONFIG found the user's code. The card came over the network, so it names no code."""

    source: str  # of the model; empty if that is built in, or came from Python
    folder: str
    task: str = ""
    loader: str = ""
    data_folder: str = ""  # of those two; under `model.start` the model may come from another


def code_of(architecture: "Named", folder: Path, data: "Data | None" = None, home: Path | None = None) -> Code | None:
    """`folder` is where the model was looked for, and `home` where the code of `data` was, if that is elsewhere."""
    # `__main__` stands for an object that was passed from Python, which no other program can import.
    named = [str(name) for name in (data and data.task, data and data.loader)]
    task, loader = (name if names_code(name) and not name.startswith("__main__:") else "" for name in named)
    source = architecture.source if names_code(architecture.source) else ""
    data_folder = str((home or folder).resolve()) if task or loader else ""
    return Code(source, str(folder.resolve()), task, loader, data_folder) if source or data_folder else None


def has_one_label(spec: TaskSpec) -> bool:
    """Whether a row is an input and a single label, as under the built-in tasks."""
    return not spec.own_task or (bool(spec.shape) and spec.label_width == 1)


def note_code(run: Path, code: Code | None) -> None:
    if code:
        write_atomically(run / CODE_FILE, msgspec.json.encode(code))
    else:
        (run / CODE_FILE).unlink(missing_ok=True)


def saved_model(
    model: "AbstractModel",
    weights: "Weights",
    architecture: "Named",
    like: str = "",
    threshold: float | None = None,
    *,
    partial: bool = False,
) -> bytes | Pieces:
    """One file, so that replacing it can never pair new weights with an old description.

    Release 0.1 wrote no checksum. If `like` is the digest of its file of this very model, the result is that file.
    """
    spec = model.spec
    is_new = spec.own_task or spec.anomaly or spec.raw_bytes or spec.unlabelled_public or spec.schema.is_new
    is_new = is_new or threshold is not None
    hidden = None if architecture.hidden is None else list(architecture.hidden)
    card = Card(FORMAT if is_new or partial else 1, architecture.source, hidden, spec, threshold, partial)
    tensors, text = model.state_dict(weights, copy=False), msgspec.json.encode(card).decode()
    if like and content_digest(released := tensor_file(tensors, {"fedtier": text})).startswith(like):
        return released
    return tensor_file(tensors, {"fedtier": f'{text[:-1]},"checksum":"{_checksum(text, tensors)}"}}'})


def _checksum(card: str, tensors: Mapping[str, Array]) -> str:
    types = sorted(f"{name}torch.{type_name(tensor)}" for name, tensor in tensors.items())
    return hashlib.sha256("".join([card, *types]).encode() + digest_of(tensors)).hexdigest()[:16]


def content_digest(content: Content) -> str:
    """The first 16 digits of its SHA-256."""
    return hashed(content, hashlib.sha256()).hex()[:16]


def file_digest(file: Path) -> str:
    """As `content_digest`. Empty if it cannot be read."""
    try:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
    except OSError:
        return ""


@dataclass(frozen=True)
class Saved:
    """The model in a RUN, or in a device's --state folder."""

    run: Path
    architecture: Card  # for its `source` and `hidden`
    spec: TaskSpec
    tensors: dict[str, Array]  # NumPy's, unless one has a type that only PyTorch knows
    threshold: float | None = None
    partial: bool = False  # as in `Card`

    def with_threshold(self, threshold: float | None) -> "Saved":
        """With the user's threshold, if they give one, in place of the stored one."""
        if threshold is None:
            return self
        if self.spec.anomaly and not math.isfinite(threshold):
            raise InputError(f"the threshold {threshold} is no score. Give a finite number.")
        if self.spec.anomaly:
            return replace(self, threshold=threshold)
        if len(self.spec.classes) != 2:
            raise InputError(
                "a threshold needs a model of two classes or of anomalies, and this is neither. Leave it out."
            )
        if not 0 <= threshold <= 1:
            raise InputError(f"the threshold {threshold} is no probability. Give a number from 0 to 1.")
        return replace(self, threshold=threshold)

    def noted(self) -> Code:
        try:
            return msgspec.json.decode((self.run / CODE_FILE).read_bytes(), type=Code)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return Code("", "")

    def code(self) -> Code | None:
        """The note, if it names the model's code."""
        return code if (code := self.noted()).source else None

    def fill(self, module: "nn.Module") -> "nn.Module":
        try:
            module.load_state_dict({name: loaded_torch().as_tensor(x) for name, x in self.tensors.items()})
        except RuntimeError as error:
            raise self.misfit(error) from None
        return module

    def misfit(self, error: Exception) -> InputError:
        reason = " ".join(str(error).split()).rstrip(".")
        return InputError(
            f"the weights in {self.run} do not fit the model: {reason:.400}. Use the one that they came from."
        )

    def no_predictions(self) -> InputError:
        return InputError(
            f"{self.run} was trained under a task of your own, and its model is not known to give a score for each "
            "class or one amount. Use it from Python, where fedtier.load(RUN).module is the trained module."
        )


def personal_file(state: Path, digest: str) -> Path:
    return state / PERSONAL_FILE.format(digest)


def load_for_use(run: Path) -> Saved:
    """As `load_saved`, but a device's folder means the personal model that goes with its shared one, if it has one."""
    own = personal_file(run, file_digest(run / MODEL_FILE))
    saved = load_saved(own if own.is_file() else run)
    if saved.partial:
        raise InputError(
            f"the model in {run} lacks the running statistics that client.local kept on the devices. "
            "Use a device's --state folder, or train with data.public to get a shared model that works alone."
        )
    return saved


def _opened(file: Path) -> tuple[str, dict[str, Array]]:
    with safetensors.safe_open(file, "np") as opened:
        header, names = (opened.metadata() or {})["fedtier"], opened.keys()
        if not any(opened.get_slice(name).get_dtype().startswith(_TORCH_TYPES) for name in names):
            return header, {name: opened.get_tensor(name) for name in names}
    need_full_install(f"the model in {file.parent}, which is your own,")
    with safetensors.safe_open(file, "pt") as opened:
        return header, {name: opened.get_tensor(name).clone() for name in names}


def load_saved(run: Path) -> Saved:
    """`run` is a folder, which means its shared model, or a model file in one."""
    run, file = (run.parent, run) if run.suffix == ".safetensors" and not run.is_dir() else (run, run / MODEL_FILE)
    if not file.is_file():
        raise InputError(f"{run} has no {file.name}. Give the folder of a finished run, or a device's --state.")
    try:
        header, tensors = _opened(file)
        if (noted := _CHECKSUM.search(header)) and noted[1] != _checksum(header[: noted.start()] + "}", tensors):
            raise InputError(f"{file} is damaged: it does not match its checksum. Restore it.")
        if (version := msgspec.json.decode(header)["format"]) not in range(1, FORMAT + 1):
            raise InputError(f"{file} has format {version}, and this release reads {FORMAT}. Upgrade fedtier.")
        card = msgspec.json.decode(header, type=Card)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise InputError(f"{file} is damaged, or not fedtier's: {error!r}. Restore it.") from None
    return Saved(run, card, card.spec, tensors, card.threshold, card.partial)
