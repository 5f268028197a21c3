"""How a fleet turns the columns of any file into the same inputs. Its figures come from public rows or the fleet."""

import re
from typing import Literal

import msgspec

CLIP = 10.0  # standard deviations: one wild reading must not wreck a step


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
    """Of an array of floats, by channel."""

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

    @property
    def is_new(self) -> bool:
        """Whether release 0.1 would refuse it or, for codes with leading zeros, misread it."""
        levels = [*self.levels, *(name for feature in self.features for name in feature.categories)]
        return bool(self.header or self.notations or self.fleet_classes) or any(
            re.match("0[0-9]", name) for name in levels
        )
