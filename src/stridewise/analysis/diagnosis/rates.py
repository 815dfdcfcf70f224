"""Name the setting that makes a run's updates larger or smaller."""

from stridewise.analysis.diagnosis.records import Records


def scaled_rate(records: Records, factor: float) -> str:
    """Return a setting with its value times the factor, such as `lr=1e-05`. `target_kl` overrides any learning rate."""
    name = "target_kl" if records.settings.get("target_kl") else "lr"
    return f"{name}={records.settings[name] * factor:.1g}"
