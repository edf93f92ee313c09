"""Numba's private names. If one of these fails after an upgrade, mend numba_internals.py."""

import os
import re
import resource
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite import ir

import svdstack
from svdstack.kernels import numba_internals as internals
from svdstack.kernels.compiling import remove_unused_caches
from svdstack.kernels.vectors import primitive


def double(number):
    return 2 * number


def cached_double(folder):
    compiled = numba.njit(double)
    internals.cache_in(folder, compiled, double)
    return compiled


def test_no_other_module_reaches_inside_numba():
    private = re.compile(r"numba\.(core|config|np|cpython)|\b_nrt\b|make_array")
    sources = Path(svdstack.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text("utf-8"))] == [
        "numba_internals.py"
    ]


def test_a_kernel_is_cached_in_our_folder_and_numbas_setting_is_kept(tmp_path):
    chosen, first, second = internals.chosen_cache(), *map(cached_double, [tmp_path] * 2)
    assert first(2) == second(2) == 4
    assert {path.suffix for path in tmp_path.rglob("*.nb?")} == {".nbi", ".nbc"}
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)
    assert internals.chosen_cache() == chosen


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:50], bytes.swapcase])
def test_a_damaged_cache_is_written_anew(tmp_path, suffix, damage):
    cached_double(tmp_path)(2)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    for hits in (0, 1):
        compiled = cached_double(tmp_path)
        assert (compiled(2), len(compiled.stats.cache_hits)) == (4, hits)


def test_a_part_of_a_kernel_counts_no_references():
    def same(values):
        return values

    def counts_references(**options):
        compiled = numba.njit((numba.float32[::1],), **options)(same)
        return "NRT_incref" in compiled.inspect_llvm(compiled.signatures[0])

    assert counts_references()
    assert not counts_references(**internals.NO_REFERENCE_COUNTS)


def test_the_helpers_that_emit_code_still_do():
    @primitive
    def sum_of_three_roots(typing, values):
        def emit(context, builder, signature, arguments):
            first = internals.array_data(context, builder, values, arguments[0])
            real = ir.DoubleType()
            kind = ir.FunctionType(real, [real])
            root = internals.declare_function(builder.module, kind, "llvm.sqrt.f64")
            total = internals.stack_slot(builder, real)
            builder.store(real(0), total)
            with internals.counting_loop(builder, ir.IntType(64)(9)) as loop:
                with builder.if_then(builder.icmp_signed("==", loop.index, ir.IntType(64)(3))):
                    loop.do_break()
                term = builder.call(root, [builder.load(builder.gep(first, [loop.index]))])
                builder.store(builder.fadd(builder.load(total), term), total)
            return builder.load(total)

        return numba.float64(values), emit

    assert numba.njit(lambda values: sum_of_three_roots(values))(np.arange(1.0, 10) ** 2) == 6


def test_a_full_disk_costs_only_the_cache(tmp_path):
    compiled, limits = cached_double(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        result = compiled(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == 4
    assert not list(tmp_path.rglob("*.nb?"))


def test_only_our_own_caches_that_are_long_unused_are_removed(tmp_path):
    current, old, recent, foreign = (tmp_path / (digit * 12) for digit in "abcd")
    for folder in (current, old, recent, foreign):
        (folder / ("notes" if folder == foreign else "kernels_0123")).mkdir(parents=True)
        if folder != recent:
            os.utime(folder, (0, 0))
    remove_unused_caches(current)
    assert sorted(tmp_path.iterdir()) == [current, recent, foreign]
