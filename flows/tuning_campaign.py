"""A tuning campaign: a few trials for every model, then more for the best. Copy it and edit it.

python flows/tuning_campaign.py TRAIN TEST

Stop it whenever you like. Started again, it goes on from the last finished fit.
"""

import sys

import svdstack

MODELS = ["biased-svd", "asvd", "asvd-dual", "svdpp", "svdpp-dual"]
FIRST_TRIALS, FINAL_TRIALS, FINALISTS = 8, 32, 3


def campaign(train, test):
    # The test pairs count as looked at, so the studies are only reused with the same test file.
    data = {"train": train, "test": test}
    survey = svdstack.tune(**data, models=MODELS, trials=FIRST_TRIALS)
    best_first = sorted(survey.models, key=lambda member: member.cv_rmse)
    finalists = [member.name for member in best_first[:FINALISTS]]
    return svdstack.run(**data, models=finalists, trials=FINAL_TRIALS)


if __name__ == "__main__":
    result = campaign(*sys.argv[1:])
    for member in result.models:
        print(f"{member.name}: RMSE {member.cv_rmse:.4f} with {member.params}")
    print(f"blend: RMSE {result.cv_rmse:.4f}, {result.submission}")
