"""The kernels on a processor with no AVX and no fused multiply-add."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

FITS = """
from svdstack.data.synthetic import make_demo
from svdstack.models.registry import create

rows = make_demo(60, 40, ratings_per_user=12).train
X, y = rows[["user", "item"]], rows["rating"]
models = [create(name).set_params(n_factors=4, n_epochs=3) for name in ("svdpp", "als")]
found = [model.fit(X, y).predict(X).tolist() for model in models]
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It asks for the oldest x86-64.")
def test_kernels_compile_without_avx_and_agree():
    oldest = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    theirs = subprocess.check_output([sys.executable, "-c", FITS + "print(found)"], env=oldest)
    exec(FITS, here := {})
    np.testing.assert_allclose(json.loads(theirs), here["found"], atol=1e-3)
