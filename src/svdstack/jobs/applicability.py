"""Which of a run's recipes can use its data, and what the data adds to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from svdstack.errors import InputError
from svdstack.io.competition import Competition
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.recipes import Recipe
from svdstack.jobs.rows import of_counts
from svdstack.metrics.evaluator import Evaluator
from svdstack.models.bayesian import MAX_PROBIT_LEVELS
from svdstack.models.registry import RANKERS
from svdstack.models.retrievers.repeat import Repeat
from svdstack.settings.members import Trait


def applicable(
    recipes: list[Recipe],
    competition: Competition,
    evaluator: Evaluator,
    skip: Callable[[str], None],
) -> list[Recipe]:
    """Those that can use this data, each with its whole search space. A named one must."""
    kept, reasons, traits = [], [], _traits(competition, evaluator)
    data, implicit = competition.dataset(), competition.implicit
    counts = implicit and of_counts(data, implicit)
    for recipe in recipes:
        if recipe.when and not traits.intersection(recipe.when):
            continue
        seen, ours = counts if counts and recipe.tier == 0 else data, is_ours(recipe.estimator)
        if reason := _misplaced(recipe, competition) or (ours and recipe.estimator.why_not(seen)):
            if recipe.named:
                raise recipe.refusal(reason)
            reasons.append(f"{recipe.name} is skipped: {reason}.")
            continue
        if recipe.tier == 0 and competition.timing != "mixed":
            recipe = recipe.preferring(recipe.estimator.for_later_rows(seen))
        if implicit and recipe.tier:  # A trial would be scored on rows that do not exist yet.
            recipe = replace(recipe, space={})
        elif ours:
            own = recipe.estimator.search_space(seen).items()
            free = {name: values for name, values in own if name not in recipe.pinned}
            recipe = replace(recipe, space=free | recipe.space)
        kept.append(recipe)
    if not kept:
        raise InputError(" ".join(["There is no model to train.", *reasons]))
    if implicit and all(recipe.tier for recipe in kept):
        needed = f"Interactions need one of these models: {', '.join(RANKERS)}."
        raise InputError(" ".join([needed, *reasons]))
    for reason in reasons:
        skip(reason)
    return kept


def _misplaced(recipe: Recipe, data: Competition) -> str | None:
    if data.implicit is None:
        return None if recipe.tier else "it ranks items, which needs a list metric or --implicit"
    if isinstance(recipe.estimator, Repeat) and not data.implicit.allow_seen:
        return "it proposes only seen items, which are barred without --allow-seen"
    if recipe.tier == 1 and not (data.target_users and data.implicit.liked_from is not None):
        return "it predicts ratings, which only lists with --liked-from have a use for"
    return None


def _traits(data: Competition, evaluator: Evaluator) -> set[Trait]:
    pairs, n_levels = data.ratings.pairs, 0 if evaluator.levels is None else len(evaluator.levels)
    lists = data.implicit if data.target_users else None
    n_texts = sum(column.kind == "text" for column in pairs.context.values())
    has: dict[Trait, bool] = {
        "text": n_texts > 0,
        "several texts": n_texts > 1,
        "context": bool(pairs.context),
        "times": pairs.times is not None,
        "two levels": n_levels == 2,
        "levels to choose": 2 <= n_levels <= MAX_PROBIT_LEVELS
        and evaluator.metric.submits != "mean",
        "side tables": bool(data.user_features or data.item_features),
        "ratings": bool(lists and lists.liked_from is not None),
        "repeats": bool(data.implicit and data.implicit.allow_seen),
    }
    return {trait for trait in has if has[trait]}
