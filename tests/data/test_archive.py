import numpy as np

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
