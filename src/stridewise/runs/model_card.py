"""An export's README.md ends with a hash of its text, which tells a card that is ours from one that is the user's."""

import hashlib
import re
from pathlib import Path

README = "README.md"
NEW_CARD = "README.new.md"
"""Where the card goes if README.md is the user's."""

_SIGNED = re.compile(rb"(?P<text>.*)<!-- Written by Stridewise: (?P<hash>[0-9a-f]{16}) -->\n", re.DOTALL)


def signed(text: str) -> bytes:
    content = text.encode()
    return content + f"<!-- Written by Stridewise: {_hash(content)} -->\n".encode()


def is_unedited(file: Path) -> bool:
    """Return whether a file is a card as it was written, and so may be replaced."""
    card = _SIGNED.fullmatch(file.read_bytes()) if file.is_file() else None
    return bool(card and card["hash"].decode() == _hash(card["text"]))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
