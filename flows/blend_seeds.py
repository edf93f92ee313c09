"""A blend of runs that differ in their seed. Copy it and edit it.

python flows/blend_seeds.py TRAIN TEST
"""

import sys

import svdstack

SEEDS = 3


def blend_seeds(train, test):
    # Folds do not depend on the seed, so these runs' members can be stacked together.
    runs = [svdstack.run(train=train, test=test, preset="fast", seed=n) for n in range(SEEDS)]
    return runs[0], svdstack.blend(runs)


if __name__ == "__main__":
    one, blend = blend_seeds(*sys.argv[1:])
    print(f"One run: RMSE {one.cv_rmse:.4f}. All {SEEDS}: {blend.cv_rmse:.4f}, {blend.submission}")
