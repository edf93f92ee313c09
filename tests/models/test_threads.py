from svdstack.models.threads import _Pacer


def test_threads_are_dropped_while_one_is_kept_off_its_core_and_tried_again_later():
    pacer, sizes = _Pacer(2), []
    # Compiling; a quiet machine; short epochs beside a busy core; then a second on one thread.
    for seconds, share, count in ((5, 0.1, 1), (0.01, 1, 9), (0.011, 0.5, 7), (0.05, 1, 20)):
        for _ in range(count):
            pacer.note(seconds, share * seconds)
        sizes.append(pacer.size)
    assert sizes == [2, 2, 1, 2]
