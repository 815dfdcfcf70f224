"""One module per command: each wires methods, engine, tasks and the run folder together."""
