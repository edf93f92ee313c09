import numpy as np

from svdstack.jobs.cache import Cache
from svdstack.jobs.job import Job, Result
from svdstack.storage.workspace import Workspace


def test_a_fit_is_kept_only_if_it_would_be_the_same_again(tmp_path):
    cache, found = Cache(Workspace.at(tmp_path)), {}
    for state in ("done", "diverged", "late"):
        job = Job(state, "label", "stage", None, 0)
        cache.put(job, Result(state, np.ones(3, np.float32)))
        found[state] = cache.get(job, ()) is not None
    assert found == {"done": True, "diverged": False, "late": False}
