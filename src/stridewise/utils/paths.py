"""The type of a path argument has its own module, so that `--help` waits for no other import."""

import os

PathLike = str | os.PathLike[str]
