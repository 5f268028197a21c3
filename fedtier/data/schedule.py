"""Training settings that suit a table's size, where the user has chosen none."""

from fedtier.common.settings import Settings
from fedtier.data.trial import Trial


def suited(settings: Settings, trial: Trial) -> Settings:
    return settings
