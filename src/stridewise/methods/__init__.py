"""The methods: each part keeps its settings beside its mathematics."""
