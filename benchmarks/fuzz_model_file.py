"""Fuzz the loading and the use of model files, guided by coverage. It needs `pip install atheris`.

    python benchmarks/fuzz_model_file.py tests/formats/*.svdstack -max_total_time=1200 -timeout=30

Any small model file can be a seed. Other arguments are libFuzzer's, such as a crash to repeat.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parents[1] / "tests"))
scratch = tempfile.TemporaryDirectory()
# An index out of bounds then raises, and kernels compiled that way stay out of the usual cache.
os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": scratch.name}

import svdstack.models.kernels.neighbours  # noqa: E402 (Numba cannot compile instrumented code)
import svdstack.models.kernels.scoring  # noqa: E402, F401

with atheris.instrument_imports(include=["svdstack"], enable_loader_override=False):
    import model_edits

SEEDS = [model_edits.members_of(word) for word in sys.argv if word.endswith(".svdstack")]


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
    flags = [word for word in sys.argv if not word.endswith(".svdstack")]
    atheris.Setup([flags[0], "-max_len=64", "-len_control=0", *flags[1:]], try_one)
    atheris.Fuzz()
