"""How a fleet turns the columns of any file into the same inputs. Its figures come from public rows or the fleet."""

import re
from typing import Literal

import msgspec

CLIP = 10.0  # standard deviations: one wild reading must not wreck a step
DAY = 86_400.0


class Feature(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A column. Its inputs are, in this order: its scaled value or one per category; two per cycle; one for a gap."""

    name: str
    kind: Literal["number", "category", "date", "clock"]
    centre: float = 0.0
    scale: float = 1.0
    low: float = 0.0  # the range of the public rows, widened to round numbers
    high: float = 0.0
    categories: tuple[str, ...] = ()  # in lower case; numbers in their shortest spelling
    cycles: tuple[float, ...] = ()  # periods in seconds, each seen as a sine and a cosine
    gaps: bool = False  # whether an input marks a missing value. The others are then 0 in any case

    @property
    def width(self) -> int:
        return (len(self.categories) if self.kind == "category" else 1) + 2 * len(self.cycles) + self.gaps


class Scaling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The centre and the scale of each channel of an array of floats."""

    axis: int  # of one input
    centre: tuple[float, ...]  # one for all, or one per channel
    scale: tuple[float, ...]


class Notation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How one column is written, as the settings say or the training files have proved."""

    missing: tuple[str, ...] = ()  # beside those of every column
    names: tuple[str, ...] = ()  # words such as NA that are values here. One in lower case matches in any case
    point: str = ""  # the decimal mark under which 1.234 is read, if that is known
    comma: str = ""  # the same for 1,234
    dates: str = ""  # "dmy" or "mdy", if that is known


class Timing(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a device's rows are ordered and, if there are `lags`, how they become windows of (steps, channels).

    The channels are the features' inputs, then a sine and a cosine for each cycle.
    """

    column: str = ""  # empty: the rows are in order, one second apart
    owners: tuple[str, ...] = ()  # the columns that tell devices apart, in a file that has them
    lags: tuple[float, ...] = ()  # how far before the window's end each step lies, from the oldest down to 0
    timed: bool = False  # the lags are seconds, not rows
    horizon: float = 0.0  # how far after the window's end its label lies
    horizon_timed: bool = False
    step: float = 1.0  # the usual seconds between two rows
    gap: float = 1.0  # seconds between two rows, above which no window spans both
    cycles: tuple[float, ...] = ()  # periods in seconds

    @property
    def steps_ahead(self) -> float:
        return self.horizon / self.step if self.horizon_timed else self.horizon


class Schema(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    label: str = "label"
    features: tuple[Feature, ...] = ()  # none for images and arrays
    scaling: Scaling | None = None
    missing: tuple[str, ...] = ()
    dates: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    levels: tuple[str, ...] = ()  # what the classes are matched by, if their names do not tell: 1.5 for `1,5`
    header: int | None = None
    notations: tuple[tuple[str, Notation], ...] = ()  # by the key of the column
    fleet_classes: bool = False  # the classes are those that the devices named, which leaves out any that few rows have
    timing: Timing | None = None

    @property
    def has_windows(self) -> bool:
        return bool(self.timing and self.timing.lags)

    @property
    def past(self) -> slice | None:
        """The channels of a forecast that hold its label's own past, which is its last feature."""
        if not (self.timing and self.timing.horizon):
            return None
        end = sum(feature.width for feature in self.features)
        return slice(end - self.features[-1].width, end)

    @property
    def is_new(self) -> bool:
        """Whether release 0.1 would refuse it or, for codes with leading zeros, misread it."""
        levels = [*self.levels, *(name for feature in self.features for name in feature.categories)]
        return bool(self.header or self.notations or self.fleet_classes or self.timing) or any(
            re.match("0[0-9]", name) for name in levels
        )
