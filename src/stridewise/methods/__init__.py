"""Each method keeps its spec and its settings beside its mathematics."""
