"""Every setting, with its type, range, default and meaning. The defaults are plain FedAvg: presets add the method."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from fedtier.common.config.presets import PRESETS

BUILT_IN = ("digits", "fashion-mnist")
DEFAULT_STEPS = 20
TOLERANCE = 0.2
LEAST_CLIP, MOST_CLIP = 1e-9, 1e9
ADAMW_RATE = 0.001

Count = Annotated[int, Field(ge=0, le=10**9)]
Positive = Annotated[int, Field(ge=1, le=10**9)]
Rate = Annotated[float, Field(gt=0, le=1e6)]
Share = Annotated[float, Field(gt=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], Field(max_length=100_000)]
Spellings = Annotated[list[str | int | float], Field(max_length=1000)]
Code = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]
Span = Count | Annotated[str, Field(max_length=40)]  # rows, or a duration
Keep = Positive | Literal["auto", "harmless", "half", "all"]
Weighting = Literal["examples", "bounded", "equal"]
StockName = Literal[
    "FedAvg", "FedAvgM", "FedAdam", "FedAdagrad", "FedYogi",
    "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan",
]  # fmt: skip

# `data.schema` takes the name of a method that pydantic has deprecated.
warnings.filterwarnings("ignore", 'Field name "schema" in "Data"', UserWarning)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Data(Section):
    source: str | None = None
    """`digits`, `fashion-mnist`, or a file, folder or glob. Unset: `digits`, unless `label` or `test` is set."""
    label: str | None = None
    """The column to predict. Unset: `label`."""
    task: Literal["classification", "regression", "anomaly"] | Code | None = None
    """`classification`, `regression`, `anomaly`, or `module:Class` for a `fedtier.Task`. Unset: inferred, if clear."""
    classes: Annotated[list[str | int | float], Field(max_length=10_000)] = Field(default_factory=list)
    """Every class of the label, as a list. Rows of any other are skipped. Unset: those that the rows show."""
    schema: str | None = None  # type: ignore[assignment]
    """A RUN or a model file whose schema and class shares are taken, so that devices do not describe their rows."""
    loader: Code | None = None
    """`module:function` that turns a path into a dataset, in place of our own readers."""
    device: str | None = None
    """The column that names a row's device. Unset: each of several files is a device."""
    site: str | None = None
    """The column that names a device's edge. Unset: the folders of several files are the sites."""
    group: str | None = None
    """A column, such as a patient's id, whose rows are held out together, or "" for none. Unset: a repeated id."""
    time: str | None = None
    """The column that orders a device's rows, or "" for none. Unset: a column of times, if neighbours are alike."""
    window: Span | None = None
    """How far the model looks back, in rows or as a duration such as "24h". Unset: 32 rows or more for a forecast."""
    horizon: Span | None = None
    """How far ahead of the window's end its label lies, in rows or as a duration. Unset: at its end."""
    alarms: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of normal rows that may raise an alarm, which sets the threshold. Unset: 0.01 for anomalies."""
    header: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """The header's line in a text file, or its row in a sheet, counted from 1. Unset: it is found."""
    drop: Names = Field(default_factory=list)
    """Columns to ignore, as a list."""
    categories: Names = Field(default_factory=list)
    """Columns that are categories, as a list. Even their rare values and names then stand in the model's file."""
    values: dict[str, Annotated[list[str | int | float], Field(min_length=1, max_length=1000)]] = Field(
        default_factory=dict
    )
    """Columns whose categories are these and no others, as a table such as { diet = ["normal", "liquid"] }."""
    redact: bool = True
    """Whether rare values, names, free text and exact extremes stay out of the schema, and names off the nodes."""
    missing: Spellings | dict[str, Spellings] = Field(default_factory=list)
    """Further spellings of a missing value: a list, or a table by column such as { co = [-200], "*" = ["n.d."] }."""
    dates: Literal["dmy", "mdy"] | None = None
    """`dmy` or `mdy`, where 01/02/2024 could be either."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where 1,234 could be read in two ways."""
    image: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=3, max_length=3)] | None = None
    """[channels, height, width] to which images are brought. Unset: their commonest size, at most 64 a side."""
    integers: Literal["ids", "amounts"] | None = None
    """Whether an .npz array holds `ids`, which stay as they are, or `amounts`. Unset: as the model uses them."""
    test: Annotated[float, Field(ge=0, lt=1)] | str | None = None
    """A path, or the share to hold out, from 0 to below 1. Unset: 0.2, or 0 with no source; a built-in has its own."""
    split: Literal["rows", "devices", "last", "time"] | None = None
    """Test `rows` at random, whole `devices`, each one's `last` rows, or all after one `time`. Unset: as suits them."""
    public: Count | str | None = None
    """A path, or a number of rows taken class-wise out of the source. Unset: a tenth, and usually 20 to 1,000."""
    balance: bool = True
    """Whether classes are weighted to count the same. Unset: only for a table or images under a built-in task."""
    shares: dict[str, Rate] = Field(default_factory=dict)
    """How common each class is in the fleet, for probabilities. Unset: as the devices describe their rows."""
    dirichlet: Rate | None = None
    """Concentration of a made-up partition: the smaller, the more skewed."""
    labels: Positive | None = None
    """Classes per device in a made-up partition. With neither this nor `dirichlet` the partition is IID."""
    _released: bool = False

    @property
    def released(self) -> bool:
        """Whether a RUN of release 0.1 goes on, whose weights belong to the rows as that release encoded them."""
        return self._released

    def as_released(self) -> Self:
        """Release 0.1 also kept every value, took all whole numbers as amounts, and looked for no id or time."""
        redact = self.redact and "redact" in self.model_fields_set
        then = {"integers": "amounts", "group": "", "time": "", "split": "rows"}
        values = {"redact": redact} | {key: getattr(self, key) or value for key, value in then.items()}
        # Datasets from Python count as a built-in source. Neither has columns.
        data = self.model_copy(update={"split": values["split"]} if self.source in BUILT_IN else values)
        data._released = True
        return data

    @property
    def has_own_files(self) -> bool:
        """Whether the server can do without the devices' rows."""
        return all(isinstance(rows, str) or self._is_none(rows) for rows in (self.public, self.test))

    @property
    def has_windows(self) -> bool:
        return bool(self.window or self.horizon)

    @property
    def has_test(self) -> bool:
        return not self._is_none(self.test)

    def _is_none(self, rows: float | str | None) -> bool:
        return rows == 0 or (rows is None and self.source is None)

    @property
    def categorical(self) -> list[str]:
        return [*self.categories, *self.values]

    @property
    def kind(self) -> Literal["classification", "regression"] | None:
        """What the label is, if `task` or `classes` says so."""
        if self.task == "regression":
            return "regression"
        return "classification" if self.task in ("classification", "anomaly") or self.classes else None

    @property
    def finds_anomalies(self) -> bool:
        return self.task == "anomaly"

    @property
    def asks_for_balance(self) -> bool:
        return self.balance and ("balance" in self.model_fields_set or bool(self.shares))

    @property
    def missing_by_column(self) -> dict[str, list[str | int | float]]:
        """The spellings of a missing value, by column. Those that apply to every column are under `*`."""
        return self.missing if isinstance(self.missing, dict) else {"*": self.missing}

    def missing_spellings(self) -> tuple[str, ...]:
        """The spellings of a missing value that apply to every column."""
        return tuple(map(str, self.missing_by_column.get("*", ())))

    def paths(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in ("source", "public", "test")}
        return {n: v for n, v in values.items() if isinstance(v, str) and not (n == "source" and v in BUILT_IN)}

    def with_paths_of(self, other: "Data") -> Self:
        """A copy with the paths of `other`, and with empty ones where that has none."""
        paths = {name: other.paths().get(name, "") for name in self.paths()}
        return self.model_copy(update=paths | ({"schema": other.schema or ""} if self.schema else {}))


class Architecture(Section):
    source: Annotated[str, Field(pattern=r"^(mlp|cnn|[\w.]+:\w+)$")] = "mlp"
    """`mlp`, `cnn`, or `module:function`, called with the shape of one input and the number of outputs."""
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=65536)]], Field(max_length=64)] | None = None
    """Widths of the fully connected hidden layers, as a list. Unset: [64, 64] for `mlp`, [120, 84] for `cnn`."""
    start: str | None = None
    """An earlier RUN, whose weights and schema this one takes over."""


class Topology(Section):
    edges: Annotated[int, Field(ge=0, le=10_000)] | None = None
    """Number of edges, up to 10,000; 0 is flat. Unset: what the data says."""
    devices: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Number of devices, from 1 to a million. Unset: what the data says."""
    fraction: Share = 1.0
    """Share of its devices that an aggregator asks each round, above 0 and up to 1."""


class Sender(Section):
    """What a tier sends: a device or an edge its updates, the server the changes of the model on their way down."""

    density: Share = 1.0
    """Share of the entries sent, largest first, above 0 and up to 1. What is left out is sent later."""
    bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = 32
    """Bits of each value sent, with its sign: 1 to 8, or 32 for exact values."""
    least: Count = 0
    """Entries sent whatever the density; fewer above 32,768 parameters. Setting `density` clears it."""


class Aggregation(Sender):
    weighting: Weighting = "examples"
    """Weights of the mean: the `examples` that each sender claims, those `bounded` near their median, or `equal`."""
    screen: bool = False
    """Whether updates are screened on withheld public rows before they are averaged."""
    strategy: StockName | Code | None = None
    """A Flower strategy in place of our mean: a name such as `FedMedian`, `module:Class`, or in Python an object."""
    options: dict[str, int | float] = Field(default_factory=dict)
    """Arguments of that strategy, as a table such as { beta = 0.3 }."""
    deadline: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Seconds that a deployed round may last. Unset: it follows the time that the faster half of the nodes takes."""
    quorum: Share = 0.3
    """Share of those asked that must answer. Below it a deployed run pauses, and spends no rounds."""


class Server(Aggregation):
    rounds: Positive = 30
    """Server rounds. More rounds extend a finished run."""
    keep: Keep = "all"
    """Candidates averaged, lowest loss first: a number, `half`, `all`, `auto` (the best prefix) or `harmless`."""
    sample: Positive = 500
    """Rows of the second sample, on which candidates are scored."""
    quick_sample: Count | Literal["auto"] = 0
    """Rows that updates are scored on first; the second sample only settles doubts. `auto`: for a costly model."""
    reference_steps: Positive | None = None
    """Steps of screening's reference update. Unset: `client.steps` up to 200, else 20, or less with a quick sample."""
    shrink: bool = False
    """Whether the second sample chooses the weights' scale: smaller after a round, and at the end for a rare class."""
    reweight: bool = False
    """Whether public rows are sampled at random and weighted to the fleet's mix of classes, not class by class."""
    momentum: Momentum = 0.0
    """Momentum on the server's step, from 0 to below 1."""
    nesterov: bool = False
    """Whether momentum looks a step ahead, which keeps it steady although compression delays the updates."""
    averaging: bool = False
    """Whether the run's model is a running average of the last rounds' models, which evens out their noise."""
    best: bool = False
    """Whether the run's model is that of the round with the lowest loss on the second sample. Not for classes."""
    unlearn: bool = False
    """Whether a classifier of images is searched for a backdoor after the last round, and unlearns what is found."""
    baseline: bool | None = None
    """Whether the public rows alone are scored first. Unset: yes, unless that would take a large part of the run."""
    wait: Annotated[float, Field(ge=0, le=1e9)] = 60.0
    """Seconds after the last node has joined at which a deployed run starts with only a quorum of its fleet."""


class Edge(Aggregation):
    rounds: Positive = 2
    """Edge rounds per server round."""
    steps: Count = 0
    """Fine-tuning steps on the shared pool per edge round."""
    gain: Annotated[float, Field(ge=1, le=100)] = 1.0
    """The most by which the mean of the devices' updates is lengthened, where they have cancelled out in it."""
    lr: Rate | None = None
    """Learning rate of fine-tuning. Unset: that of the devices."""


class Client(Sender):
    source: Code | None = None
    """`module:function` that turns a device's name and path into a NumPyClient, which trains in place of ours."""
    steps: Positive | None = None
    """Training steps per request. With neither this nor `epochs`: 20."""
    epochs: Positive | None = None
    """Passes over the device's rows per request, in place of `steps`."""
    most_steps: Positive | None = None
    """Steps per request at most, under `epochs`. Unset: no bound, unless the epochs for a table are chosen for you."""
    batch: Positive = 32
    """Rows per step."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """`sgd` or `adamw`. It starts afresh at every request."""
    lr: Rate = 0.05
    """Learning rate, above 0. Under `adamw` its default is 0.001."""
    schedule: Literal["constant", "cosine"] = "constant"
    """`cosine` lowers the learning rate from round to round, towards 0 after `server.rounds`."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`bfloat16` trains under autocast, which is faster on a recent GPU. Weights and scores stay in float32."""
    proximal: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """FedProx's μ: the loss gains μ/2 times the squared distance from the model received."""
    momentum: Momentum = 0.0
    """Momentum of SGD, from 0 to below 1. It starts from rest at every request."""
    decay: Annotated[float, Field(ge=0, le=1e3)] | None = None
    """Weight decay. Unset: none, but for the built-in model on a table, where it follows from the amount of data."""
    l1: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """λ, the pull towards the model received. Above 0, updates travel as sparse vectors."""
    budget: Annotated[int, Field(ge=1, le=2**40)] | None = None
    """Bytes that a device may send per request. The density follows from it."""
    l1_rule: Literal["uniform", "data"] = "uniform"
    """`uniform` gives every device λ; `data` gives a device with n rows λ·√(500 / n)."""
    sample: Count = 0
    """Rows of the first sample, on which a device trains and validates. 0 turns both off."""
    mix: Rate | None = None
    """Rows of the first sample that a device trains on, at most, for each row of its own. Unset: all of them."""
    whiten: bool = False
    """Whether SGD's gradients are whitened by each layer's inputs on the first sample. A preset may leave it off."""
    calibrate: bool = False
    """Whether a device allows for its own mix of classes, so that its update does not pull the model towards it."""
    tolerance: Annotated[float, Field(ge=0)] = TOLERANCE
    """Accuracy, R² or, under your own task, share of the first loss that an update may lose on the first sample."""
    holdout: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """Share of rows only scored on. Unset: 0.2 (to 0.5 on tiny devices) if personal, alarms or no test; else 0."""
    local: Names = Field(default_factory=list)
    """Globs of the parameters and buffers that never leave the device, as a list."""
    personalise: bool = False
    """Whether a device adapts the final model to its own rows, and keeps that if it scores better."""
    train: Annotated[list[str], Field(min_length=1)] = Field(default_factory=lambda: ["*"])
    """Globs of the parameters to train, as a list. The others stay frozen."""


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    """ε of the whole run, from 0.001 to 1,000: the smaller, the more private. Unset: no differential privacy."""
    delta: Annotated[float, Field(ge=1e-15, le=0.1)] = 1e-6
    """δ of the whole run. Keep it well below 1 / the number of units."""
    unit: Literal["row", "device"] = "row"
    """What is protected: a `row`, with all of its `data.group`, or a whole `device`."""
    trust: Literal["nobody", "parent"] = "nobody"
    """Who may see an update before its noise: `nobody`, or the device's `parent`, which then adds far less."""
    group: Annotated[int, Field(ge=1, le=1000)] = 1
    """Devices whose updates a parent sees only as one secure sum, up to 1,000. 1 is no secure sum."""
    answers: Positive | None = None
    """Answers of each device that the budget is spread over. Unset: as many as `server.rounds` will ask for."""
    clip: Annotated[float, Field(ge=LEAST_CLIP, le=MOST_CLIP)] | None = None
    """Length to which a row's whitened gradient is clipped. Unset: it follows from the public rows, or is 1."""

    @property
    def is_on(self) -> bool:
        return self.epsilon is not None or self.group > 1


class Attack(Section):
    kind: Literal["sign", "label", "noise", "alie", "ipm", "stall", "backdoor", "nan", "adaptive"] | None = None
    """The fault to simulate: `sign`, `label`, `noise`, `alie`, `ipm`, `stall`, `backdoor`, `nan` or `adaptive`."""
    fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of the devices that are bad, from 0 to 1."""
    edges: Count = 0
    """Number of edges that are bad."""
    scale: Rate | None = None
    """Strength of `sign` (unset: 4), `noise` (4), `ipm` (2), `alie` (1 to 1.5) or `backdoor` (1: half of the rows)."""
    jitter: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """Length of the noise that each `alie` or `ipm` attacker adds to their common update, relative to that update."""
    trigger: Literal["corner", "patch", "blend"] = "corner"
    """A backdoor's mark: a bright `corner`, a small `patch` anywhere, or a faint pattern to `blend` into the input."""


class Settings(Section):
    preset: str = "default"
    """The method: `default`, `lean`, `published`, `greedy`, `hierarchical`, `sparse` or `fedavg`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Every random draw derives from this whole number."""
    data: Data = Data()
    model: Architecture = Architecture()
    topology: Topology = Topology()
    server: Server = Server()
    edge: Edge = Edge()
    client: Client = Client()
    privacy: Privacy = Privacy()
    attack: Attack = Attack()
    _pinned: frozenset[str] = frozenset()

    @property
    def pinned(self) -> frozenset[str]:
        """The keys that the user has set to the very value that the preset has."""
        return self._pinned

    def with_given(self, keys: Iterable[str]) -> Self:
        """A copy that knows which keys the user has set."""
        other = self.model_copy()
        other._pinned = frozenset(self._at_preset().intersection(keys))
        return other

    def left_to_preset(self) -> set[str]:
        """The keys that have their value from the preset. A run may adapt only these to its data and its model."""
        return self._at_preset() - self._pinned

    def _at_preset(self) -> set[str]:
        now = self.flattened()
        return {key for key, value in PRESETS.get(self.preset, {}).items() if now[key] == value}

    def adapted(self, values: Mapping[str, object]) -> Self:
        """As `with_values`, but only for the keys that are left to the preset."""
        return self.with_values({key: values[key] for key in values.keys() & self.left_to_preset()})

    @property
    def device_rounds(self) -> int:
        """The number of rounds in the whole run in which devices train."""
        return self.server.rounds * (self.edge.rounds if self.topology.edges else 1)

    @property
    def devices_get_public_rows(self) -> bool:
        return bool(self.client.sample or self.client.whiten)

    @property
    def devices_validate(self) -> bool:
        """With a quick sample a device leaves that to a parent that screens, unless it was given another tolerance."""
        parent = self.edge if self.topology.edges else self.server
        return self.server.quick_sample in (0, "auto") or not parent.screen or self.client.tolerance != TOLERANCE

    def with_values(self, values: Mapping[str, object]) -> Self:
        """A copy with these values, given by dotted key. They are not checked."""
        changed: dict[str, object] = {}
        for key, value in values.items():
            name, _, inner = key.partition(".")
            section: Any = changed.get(name, getattr(self, name))
            changed[name] = section.model_copy(update={inner: value}) if inner else value
        return self.model_copy(update=changed)

    def with_topology(self, edges: int, devices: int) -> Self:
        return self.with_values({"topology.edges": edges, "topology.devices": devices})

    def without_paths(self) -> Self:
        """Other nodes must not learn this node's paths, and a run must stay the same run when its files move."""
        return self.with_values({"data": self.data.with_paths_of(Data()), "model.start": self.model.start and ""})

    def flattened(self) -> dict[str, object]:
        """All values, by dotted key."""
        return dotted(self.model_dump())


# These may differ when a run is started again.
FREE_KEYS = {"server.rounds", "server.wait", "server.deadline", "server.quorum", "edge.deadline", "edge.quorum"}
SECTIONS = [name for name, field in Settings.model_fields.items() if isinstance(field.default, Section)]


def dotted(tables: dict[str, object]) -> dict[str, object]:
    """Turn {"server": {"rounds": 3}} into {"server.rounds": 3}."""
    flat: dict[str, object] = {}
    for name, value in tables.items():
        if name in SECTIONS and isinstance(value, dict):
            flat.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat
