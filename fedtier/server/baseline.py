"""The baseline that the fleet has to beat: a model trained on the public rows alone."""

from fedtier.common.compression.update import Weights
from fedtier.common.model.alarms import alarm_share
from fedtier.common.task.examples import Rows, joined
from fedtier.common.training.baselines import batch_alone, steps_alone, trained_alone
from fedtier.server.effort import rows_per_request
from fedtier.server.plan import Plan

CHEAP_BASELINE = 2e10  # rows trained on × parameters: a few seconds
BASELINE_SHARE = 0.2  # of the rows that the fleet trains on


def public_only(plan: Plan) -> Weights | None:
    if plan.start and not alarm_share(plan.settings) and plan.settings.server.baseline is not False:
        return plan.start  # a private run's first model is this very one
    rows = joined(plan.pools.parts)
    if len(rows) and not plan.model.spec.unlabelled_public and _baseline_wanted(plan, rows):
        return trained_alone(plan.model, rows, plan.settings, "public-only")
    return None


def _baseline_wanted(plan: Plan, rows: Rows) -> bool:
    """Unless `server.baseline` decides, the baseline is trained if it is cheap, or cheap beside the fleet's work."""
    settings, client, model = plan.settings, plan.settings.client, plan.model
    if settings.server.baseline is not None:
        return settings.server.baseline
    alone = steps_alone(model, rows, settings) * batch_alone(model, settings)
    visits = settings.device_rounds * max(1, round(settings.topology.fraction * (settings.topology.devices or 1)))
    each = rows_per_request(client, plan.device_rows)
    return alone * model.layout.total <= CHEAP_BASELINE or alone <= BASELINE_SHARE * visits * each
