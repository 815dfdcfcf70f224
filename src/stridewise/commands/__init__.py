"""The Python calls, each in a file named after its command."""
