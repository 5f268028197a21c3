"""A device's answer under differential privacy: the noised sum of all of its rows' clipped gradients."""

import logging

import numpy as np

from fedtier.client.large import groups_of
from fedtier.client.rows import Loader
from fedtier.client.secure import shared_summands
from fedtier.common.errors import AbsentError, InputError, UnfitError
from fedtier.common.privacy.basis import Floats
from fedtier.common.privacy.clipping import clipped_sum
from fedtier.common.privacy.private_sums import PrivateSums
from fedtier.common.privacy.public_basis import basis_for
from fedtier.common.privacy.summands import Integers
from fedtier.common.protocol.inbox import TrainInstruction
from fedtier.common.protocol.run_setup import RunSetup
from fedtier.common.runtime.arrays import Array, to_numpy
from fedtier.common.task.examples import RowsOf
from fedtier.data.snapshots.reading import OnDisk

log = logging.getLogger(__name__)
ROWS_AT_ONCE = 1 << 13


def silenced(load: Loader, name: str) -> Loader:
    """Under differential privacy, rows that cannot be used count as none, and only this device's log says so.

    An error would tell a parent for free whether any row has a label of its choosing.
    """

    def rows(setup: RunSetup) -> tuple[str, RowsOf[Array] | OnDisk]:
        try:
            return load(setup)
        except InputError as error:
            if not setup.settings.privacy.epsilon or isinstance(error, UnfitError | AbsentError):  # no row causes these
                raise
            log.warning("this device sends only noise until it is started again, and spends its budget: %s", error)
            return name, setup.shared.none()

    return rows


class PrivateRows:
    """Held-out rows are used too, as their choice depends on all other rows. A device with no rows sends noise."""

    def __init__(self, setup: RunSetup, source: RowsOf[Array] | OnDisk) -> None:
        self._source, self._members = source, _members(setup, source)

    def vector(self, instruction: TrainInstruction, group: int) -> Integers:
        setup, weights, source, members = instruction.setup, instruction.weights, self._source, self._members
        basis, clip, sums = basis_for(setup, weights), setup.settings.privacy.clip, shared_summands(setup)
        assert clip and isinstance(sums, PrivateSums), "the ledger has admitted the set-up"
        total = np.zeros(basis.length)
        for start in range(0, len(source), ROWS_AT_ONCE):
            numbers = np.arange(start, min(len(source), start + ROWS_AT_ONCE))
            rows = source.take(numbers)
            shares = _class_weights(setup, to_numpy(rows.y)) / (1 if members is None else members[numbers])
            total += clipped_sum(setup.model, weights, rows, basis, clip, shares.astype(np.float32))
        return sums.vector(total, group)


def _members(setup: RunSetup, source: RowsOf[Array] | OnDisk) -> np.ndarray | None:
    """For each row, count the rows of its group. A whole group then weighs as much as one row."""
    if not setup.settings.data.group or setup.settings.privacy.unit == "device" or not len(source):
        return None
    if (groups := groups_of(source, np.arange(len(source)))) is None:
        raise UnfitError(f"its rows have no data.group {setup.settings.data.group!r}, which privacy is to protect.")
    _, numbers, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[numbers]


def _class_weights(setup: RunSetup, y: np.ndarray) -> Floats:
    """Weigh each row by the run's class shares, never by the device's own. The rarest class has weight 1."""
    if not (shares := setup.model.spec.shares):
        return np.ones(len(y), np.float32)
    weights: Floats = (min(shares) / np.array(shares, np.float32))[y]
    return weights
