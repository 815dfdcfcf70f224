"""These samplers run in the training process."""
