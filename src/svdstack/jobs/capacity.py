"""How many fits this machine's memory has room for."""

from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.problem import RATINGS_KEPT
from svdstack.jobs.recipes import Recipe, largest
from svdstack.memory import available_memory

_BYTES_PER_LAID_OUT_RATING = 40
_BYTES_PER_STACKED_ROW = 160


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
