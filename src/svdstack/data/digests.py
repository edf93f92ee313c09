"""Content hashes of data, for cache keys."""

import hashlib

import numpy as np

from svdstack.data.ids import IdMap


def digest_of(*parts: object) -> str:
    """A short hash of arrays, id maps and plain values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(ascii(part.labels.tolist() if isinstance(part, IdMap) else part).encode())
    return digest.hexdigest()[:16]
