"""What the Python calls take as a path. It stands apart so that `--help` waits for no other import."""

import os

PathLike = str | os.PathLike[str]
