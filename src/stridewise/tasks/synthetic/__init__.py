"""Generated tasks, which need no data file."""
