"""The policy losses."""

from stridewise.core.loss import Loss

LossSettings = Loss


def build_loss(settings: LossSettings, max_new_tokens: int) -> Loss:
    return settings
