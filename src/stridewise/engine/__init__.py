"""All that knows a model: loading, sampling and learning."""
