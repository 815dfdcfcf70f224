"""The run folder: its store, checkpoints and trackers."""
