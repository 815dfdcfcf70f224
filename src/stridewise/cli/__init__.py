"""The command line, with one thin file per command."""
