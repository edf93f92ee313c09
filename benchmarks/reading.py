"""Time and memory of loading a ratings file, beside `pandas.read_csv`.

python benchmarks/reading.py [--ratings 5000000] [--repeats 3] [--file F] [--no-pandas]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

from long_tailed import write_long_tailed
from svdstack.io.loading import load_competition

READERS = {
    "pandas.read_csv": pd.read_csv,
    "pandas.read_csv, ids as text": lambda path: pd.read_csv(path, dtype={0: str, 1: str}),
    "load_competition": load_competition,
}


def measure(reader: str, path: Path) -> None:
    """Runs in a process of its own, so that the peak memory is this reader's."""
    process = psutil.Process()
    imports = process.memory_info().rss
    start = time.perf_counter()
    loaded = READERS[reader](path)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(
        json.dumps([seconds, (peak - imports) / 1e6, (process.memory_info().rss - imports) / 1e6])
    )
    del loaded


def compare(readers: list[str], path: Path, repeats: int) -> None:
    runs = {reader: [] for reader in readers}
    for _ in range(repeats):
        for reader in readers:
            command = [sys.executable, __file__, "--file", str(path), "--only", reader]
            runs[reader].append(json.loads(subprocess.check_output(command)))
    print(f"{path.stat().st_size / 1e6:,.0f} MB; medians of {repeats}; memory beyond the imports\n")
    print("| reader | seconds | peak MB | MB kept |\n|---|---|---|---|")
    for reader, results in runs.items():
        seconds, peak, kept = map(statistics.median, zip(*results, strict=True))
        print(f"| {reader} | {seconds:.2f} | {peak:,.0f} | {kept:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ratings", type=int, default=5_000_000, help="size of the made-up file")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--file", type=Path, help="a CSV file to read instead")
    parser.add_argument("--no-pandas", action="store_true", help="only load_competition")
    parser.add_argument("--only", choices=READERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        measure(args.only, args.file)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or write_long_tailed(Path(folder, "ratings.csv"), args.ratings)
        compare(["load_competition"] if args.no_pandas else list(READERS), path, args.repeats)


if __name__ == "__main__":
    main()
