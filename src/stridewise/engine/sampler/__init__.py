"""The samplers that run in this process."""
