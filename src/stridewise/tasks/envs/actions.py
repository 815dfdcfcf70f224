"""Find the action in a turn."""

import re


def action_in(turn: str) -> str:
    """Return the line after the last `Action:`, or else the first line."""
    lines = re.split(r"(?i)\baction\s*:", turn)[-1].strip().splitlines()
    return lines[0].strip() if lines else ""


def command_in(turn: str) -> str:
    """Return the action in lower case, without quotes, a prompt sign or a full stop around it."""
    return " ".join(action_in(turn).lower().split()).strip(" .!>*`'\"")
