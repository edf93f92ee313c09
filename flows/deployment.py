"""svdstack as a Prefect deployment. Needs PREFECT_API_URL: see docs/distributed.md.

python flows/deployment.py
prefect deployment run competition/svdstack --param config=/path/to/competition.toml
"""

from prefect import flow

import svdstack


@flow(log_prints=True)
def competition(config: str, trials: int | None = None) -> None:
    result = svdstack.run(config, trials=trials)
    print(f"{result.metric} {result.cv_score:.4f}: {result.submission}")


if __name__ == "__main__":
    competition.serve(name="svdstack", limit=1)
