"""What this machine's memory has room for: how many fits at once, and how long lists."""

from svdstack.ensemble.retrieval import Depth
from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.problem import RATINGS_KEPT
from svdstack.jobs.recipes import Recipe, largest
from svdstack.memory import available_memory
from svdstack.splitting.splitters import most_lists

_BYTES_PER_LAID_OUT_RATING = 40
_BYTES_PER_STACKED_ROW = 160
_BYTES_PER_LISTED_ITEM = 12  # a member's item and score, and the copies on their way to the cache
_BYTES_PER_CANDIDATE, _BYTES_FOR_TREES, _BYTES_PER_SCORE = 24, 48, 5


def check_lists_fit(data: Competition, recipes: list[Recipe], length: int, n_folds: int) -> None:
    """Refuses if the members' lists, and the candidates that they make, would not fit."""
    assert data.target_users
    n_users, n_rankers = len(data.target_users.users), sum(recipe.tier == 0 for recipe in recipes)
    depth, n_held = Depth.of(length, n_users), min(n_folds * data.n_users, most_lists(length))
    needed = _BYTES_PER_LISTED_ITEM * n_rankers * depth.kept * (n_users + n_held)
    if n_folds:
        # Members propose many of the same items.
        n_candidates = min(data.n_items, int(depth.proposed * n_rankers**0.5))
        each = _BYTES_PER_CANDIDATE + _BYTES_PER_SCORE * len(recipes)
        if any(recipe.reads_members for recipe in recipes):
            each += _BYTES_FOR_TREES + _BYTES_PER_SCORE * n_rankers
        needed += n_candidates * (each * (n_users + n_held) + _BYTES_PER_STACKED_ROW * n_held)
    if needed > (free := available_memory()):
        raise InputError(
            f"Lists of {length:,} items for {n_users:,} users need about {needed / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB is free. Give a --metric with shorter lists, fewer "
            "--models, or a --test file with a part of the users."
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
