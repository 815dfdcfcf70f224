"""Measurement: evaluation and its statistics."""
