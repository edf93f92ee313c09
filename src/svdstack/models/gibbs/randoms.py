"""Random numbers by the million, looked up in tables of 65,536 quantiles.

That is several times faster than NumPy's samplers, which would otherwise set the pace on sparse
data. The tails stop at 4.3 standard deviations, which a posterior mean cannot feel.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from svdstack.features.ratings import Floats
from svdstack.models.kernels.gibbs import pick_from

_CHANCES = (np.arange(2**16) + 0.5) / 2**16
_NORMALS = ndtri(_CHANCES).astype(np.float32)
_EXPONENTIALS = -np.log(_CHANCES).astype(np.float32)


def bits(rng: np.random.Generator, size: int) -> NDArray[np.uint16]:
    return np.asarray(rng.bit_generator.random_raw(-(-size // 4))).view(np.uint16)[:size]


def normals(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    return pick_from(_NORMALS, bits(rng, math.prod(shape))).reshape(shape)


def exponentials(rng: np.random.Generator, size: int) -> Floats:
    return pick_from(_EXPONENTIALS, bits(rng, size))
