"""What this machine's memory has room for: how many fits at once, and how long lists."""

from svdstack.ensemble.members import Role
from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.recipes import Recipe, largest
from svdstack.memory import available_memory
from svdstack.splitting.splitters import most_lists
from svdstack.tasks.stage import RATINGS_KEPT
from svdstack.tasks.task import Task

_BYTES_PER_LAID_OUT_RATING = 40
_BYTES_PER_STACKED_ROW = 160
_BYTES_PER_LISTED_ITEM = 12  # a member's item and score, and the copies on their way to the cache
_BYTES_PER_CANDIDATE, _BYTES_FOR_TREES, _BYTES_PER_SCORE = 24, 48, 5


def check_candidates_fit(task: Task, recipes: list[Recipe], n_folds: int) -> None:
    """Refuses if the held-out lists, and the candidates that they make, would not fit.

    The test's users do not count, since they are answered a block at a time.
    """
    if not (n_folds and task.depth):
        return
    data, depth, length = task.competition, task.depth, task.metric.length
    roles = [recipe.role for recipe in recipes]
    n_lists, n_retrievers = (
        min(n_folds * data.n_users, most_lists(length)),
        roles.count(Role.RETRIEVER),
    )
    # Retrievers propose many of the same items.
    n_candidates = min(data.n_items, int(depth.proposed * n_retrievers**0.5))
    each = _BYTES_PER_CANDIDATE + _BYTES_PER_STACKED_ROW + _BYTES_PER_SCORE * len(recipes)
    if Role.RERANKER in roles:
        each += _BYTES_FOR_TREES + _BYTES_PER_SCORE * n_retrievers
    needed = n_lists * (_BYTES_PER_LISTED_ITEM * n_retrievers * depth.kept + n_candidates * each)
    if needed > (free := available_memory()):
        raise InputError(
            f"Validating lists of {length:,} items needs about {needed / 1e9:.1f} GB of memory, "
            f"and {free / 1e9:.1f} GB is free. Give a --metric with shorter lists, or fewer "
            "--models."
        )


def fits_in_memory(
    data: Competition, recipes: list[Recipe], n_folds: int, held_out: int, tuned: bool
) -> int:
    """How many of the hungriest fit can run at once. Refuses if not even one can."""
    n_ratings = len(data.ratings)
    needs = {
        recipe.name: (largest(recipe) if tuned else recipe.estimator).memory(
            n_ratings, data.n_users, data.n_items
        )
        for recipe in recipes
        if is_ours(recipe.estimator)
    }
    name = max(needs, key=needs.__getitem__, default=recipes[0].name)
    one_fit = needs.get(name, _BYTES_PER_LAID_OUT_RATING * n_ratings)
    laid_out = min(n_ratings * n_folds, RATINGS_KEPT)
    shared = _BYTES_PER_LAID_OUT_RATING * laid_out + _BYTES_PER_STACKED_ROW * held_out
    free = available_memory()
    if shared + one_fit > free:
        raise InputError(
            f"Training {name} on these ratings needs about {(shared + one_fit) / 1e9:.1f} GB more "
            f"memory, and {free / 1e9:.1f} GB is free. Use fewer factors or another model."
        )
    return int((free - shared) // one_fit)
