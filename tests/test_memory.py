import gzip
import platform
import subprocess
import sys

import numpy as np
import psutil
import pytest

from svdstack import memory
from svdstack.errors import InputError
from svdstack.io import formats as streams
from svdstack.io import table


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/elsewhere",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(membership, folder, names, save, tmp_path, monkeypatch):
    limit, use, cached = names
    save("9000\n", f"{folder}/{limit}")
    save("5000\n", f"{folder}/{use}")
    save(f"anon 4000\n{cached} 1000\n", f"{folder}/memory.stat")
    save("max\n", "memory.max")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", save(membership, "cgroup"))
    assert memory.available_memory() == 5000


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_a_limit_on_the_address_space_counts():
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9));"
        "from svdstack.memory import available_memory; print(available_memory())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", code])) < 10**9


def test_a_packed_file_that_will_not_fit_is_refused_early(save, monkeypatch):
    """The bad last row is not reached, and the rows read by then would have fitted."""
    rows = "".join(f"{n % 997},{n % 991},{n % 5}\n" for n in range(400_000)) + "bad\n"
    monkeypatch.setattr(streams, "BLOCK_CHARS", 100_000)
    monkeypatch.setattr(streams, "_TELLING_CHARS", 500_000)
    monkeypatch.setattr(table, "available_memory", lambda: 4_000_000)
    monkeypatch.setattr(streams, "_check_line_lengths", lambda block: seen.append(block.progress))
    seen = []
    with pytest.raises(InputError, match="of memory to read"):
        table.read_table(save(gzip.compress(rows.encode(), 1), "a.csv.gz"), "train")
    assert seen[-1] < 0.5


def test_running_out_while_reading_is_a_refusal(train, monkeypatch):
    monkeypatch.setattr(table.CellsBuilder, "add", lambda *_: bytearray(2**60))
    with pytest.raises(InputError, match=r"memory ran out while reading .*train\.csv"):
        table.read_table(train, "train")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is asked.")
def test_memory_that_was_freed_between_live_arrays_goes_back():
    arrays = [np.ones(5_000) for _ in range(5_000)]  # 200 MB
    arrays = arrays[::100]
    before = psutil.Process().memory_info().rss
    memory.return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 100e6
    assert all(array.sum() == 5_000 for array in arrays)
