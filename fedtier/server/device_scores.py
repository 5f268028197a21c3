"""The server's side of the scores that devices give on rows of their own."""

from fedtier.common.config.settings import Settings
from fedtier.server.plan import Plan

HOLDOUT = 0.2


def with_holdout(plan: Plan) -> Settings:
    """The settings as the fleet is told them. Only the server knows whether there are test rows."""
    settings, client = plan.settings, plan.settings.client
    if client.holdout is None and (client.personalise or client.local or not len(plan.test)):
        return settings.model_copy(update={"client": client.model_copy(update={"holdout": HOLDOUT})})
    return settings
