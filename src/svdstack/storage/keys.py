"""Short names for what is stored, which change when its content does."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """A name for whatever is made from these parts."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
