import pytest


@pytest.fixture(autouse=True)
def _no_call_misses_its_batch(monkeypatch):
    """A loaded machine must not change which calls are sampled together."""
    monkeypatch.setattr("stridewise.trainer.play.GRACE_SECONDS", 30)
