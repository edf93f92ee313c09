import time

import numba

from svdstack.kernels.threads import Threads, _ThreadLimit


def test_threads_are_dropped_while_one_is_kept_off_its_core_and_tried_again_later():
    limit, sizes = _ThreadLimit(2), []
    # A quiet machine; short epochs beside a busy core; then a second on one thread.
    for seconds, share, count in ((0.01, 1, 9), (0.011, 0.5, 7), (0.05, 1, 20)):
        for _ in range(count):
            limit.record(seconds, share * seconds)
        sizes.append(limit.size)
    assert sizes == [2, 1, 2]


def test_every_epoch_is_judged_but_one_that_compiles():
    @numba.njit
    def idle(team):
        with numba.objmode():
            time.sleep(0.1)

    for expected in (2, 1):
        with Threads(2) as threads:
            threads.run(idle, 2)
            assert threads._limit.size == expected
