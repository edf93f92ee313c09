import json

import numpy as np
import pytest

from model_edits import MANIFEST, members_of, write
from svdstack import InputError
from svdstack.data import archive


def test_equal_arrays_are_stored_once_whether_shared_or_copied(tmp_path):
    rows = np.arange(10_000, dtype=np.float32)
    archive.write(tmp_path / "shared", [rows, rows])
    archive.write(tmp_path / "copied", [rows, rows.copy()])
    assert (tmp_path / "shared").read_bytes() == (tmp_path / "copied").read_bytes()
    assert (tmp_path / "copied").stat().st_size < 2 * rows.nbytes


def test_the_same_bytes_keep_their_own_types_and_shapes(tmp_path):
    zeros = np.zeros(6, np.float32)
    arrays = [zeros, zeros.view(np.int32), zeros.reshape(2, 3), zeros[:0], np.zeros((0, 4))]
    archive.write(tmp_path / "file", arrays)
    read = archive.read(tmp_path / "file")
    assert [(a.dtype, a.shape) for a in read] == [(a.dtype, a.shape) for a in arrays]


RANDOM = np.random.default_rng(0)
LARGE = {  # Each with the most bytes that a number may take.
    "small integers": (RANDOM.integers(200, size=50_000), 1.1),
    "sorted": (np.sort(RANDOM.integers(-(10**5), 10**5, 50_000, np.int32)), 0.6),
    "factors": (RANDOM.standard_normal((1_000, 48), np.float32), 3.5),
    "times": (1.6e9 + np.arange(50_000.0) * 60, 0.5),
    "marks": (RANDOM.random(50_000) < 0.5, 0.25),
    "any bits": (np.frombuffer(RANDOM.bytes(200_000), np.float32), 4.1),
    "zeros": (np.zeros((500, 500), np.float16), 0.05),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_compact_archive_is_small_and_keeps_every_bit(kind, tmp_path):
    array, most = LARGE[kind]
    archive.write(tmp_path / "file", array, compact=True)
    read = archive.read(tmp_path / "file")
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert read.flags.writeable
    assert (tmp_path / "file").stat().st_size < most * array.size


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"shape": [10**9]}, "packed more tightly"),
        ({"shape": [-(10**9)]}, "damaged"),
        ({"shape": [49_999]}, "damaged"),
        ({"shape": [50_001]}, "damaged"),
        ({"dtype": "O"}, "unknown way"),
        ({"filter": "other"}, "unknown way"),
        ({"planes": ["0.0.zst"]}, "damaged"),
    ],
)
def test_an_array_that_is_not_what_it_claims_is_refused(edit, message, tmp_path):
    archive.write(path := tmp_path / "file", LARGE["small integers"][0], compact=True)
    manifest = json.loads((members := members_of(path))[MANIFEST])
    manifest["content"] |= edit
    with pytest.raises(InputError, match=message):
        archive.read(write(path, members | {MANIFEST: json.dumps(manifest)}))
