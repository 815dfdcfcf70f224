"""The trainer runs the steps. It names no method and no engine."""
