from svdstack.data import archive
from svdstack.fingerprints import digest
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.jobs.cache import Cache
from svdstack.jobs.job import Job
from svdstack.jobs.problem import Problem
from svdstack.storage.workspace import Workspace


def test_a_fit_that_was_kept_as_diverged_is_made_again(tmp_path):
    workspace, job = Workspace.at(tmp_path), Job("key", "label", "problem", None, 0)
    found = {}
    for state in ("done", "diverged"):
        archive.write(workspace.caches[0] / "key.fit", {"state": state})
        found[state] = Cache(workspace).get(job, ()) is not None
    assert found == {"done": True, "diverged": False}


def test_only_ratings_with_a_far_tail_have_other_keys_than_in_the_first_release(small_demo):
    def keeps_its_key(first_rating):
        train = small_demo.train.copy()
        train.loc[0, "rating"] = first_rating
        problem = Problem(load_competition(train, options=ReadOptions(rating_scale="0,999")), None)
        return problem.digest(None) == digest(*map(problem.digests.get, ("data", "test")), None)

    assert keeps_its_key(5)
    assert not keeps_its_key(999)
