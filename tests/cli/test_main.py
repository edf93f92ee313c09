import pytest

from svdstack.cli.main import _machine_trouble


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        (OSError(28, "No space left on device"), "[Errno 28] No space left on device"),
        (MemoryError(), "Out of memory."),
        (TimeoutError(), "TimeoutError()"),
        (KeyError("ours to mend"), None),
    ],
)
def test_the_machines_trouble_is_named_even_when_a_library_wraps_it(cause, said):
    wrapped = RuntimeError("a task failed")
    wrapped.__cause__ = cause
    assert _machine_trouble(wrapped) == said
