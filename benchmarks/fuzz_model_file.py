"""Fuzz the loading and the use of model files, guided by coverage. It needs `pip install atheris`.

    python benchmarks/fuzz_model_file.py CORPUS_FOLDER -max_total_time=1200 -timeout=60

An input picks one of the tests' small models, and edits to it. The arguments are libFuzzer's.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
scratch = tempfile.TemporaryDirectory()
# An index out of bounds then raises, and kernels compiled that way stay out of the usual cache.
os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": scratch.name}

# Numba cannot compile instrumented code.
KERNELS = [f"svdstack.kernels.{path.stem}" for path in ROOT.glob("src/**/kernels/*.py")]
with atheris.instrument_imports(["svdstack"], KERNELS, enable_loader_override=False):
    import model_edits

SEEDS = list(model_edits.originals(Path(scratch.name)).values())


def try_one(data: bytes) -> None:
    choices = atheris.FuzzedDataProvider(data)

    def pick(n: int) -> int:
        return choices.ConsumeIntInRange(0, n - 1)

    members = model_edits.edited(SEEDS[pick(len(SEEDS))], pick)
    path = model_edits.write(Path(scratch.name) / "model", members)
    if pick(16) == 15:  # Now and then, damage the zip itself too.
        whole = bytearray(path.read_bytes())
        whole[pick(len(whole))] = pick(256)
        path.write_bytes(whole)
    model_edits.is_refused(path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], "-max_len=64", "-len_control=0", *sys.argv[1:]], try_one)
    atheris.Fuzz()
