"""Where a deployed device's rows come from."""

from collections.abc import Callable

from fedtier.common.briefing import Briefing
from fedtier.common.errors import InputError
from fedtier.common.examples import Examples
from fedtier.data.trial import load_trial


def partition_rows(partition: int) -> Callable[[Briefing], Examples]:
    """One device's share of the source, cut as the server's settings say."""

    def load(briefing: Briefing) -> Examples:
        shares = list(load_trial(briefing.settings).devices.values())
        if partition >= len(shares):
            raise InputError(f"--partition {partition}: the run has {len(shares)} devices. Number them from 0.")
        return shares[partition]

    return load
