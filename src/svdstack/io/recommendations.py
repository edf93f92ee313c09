"""Writing recommendations and similar items as CSV, block by block."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.io.writing import (
    format_of,
    id_text,
    joined,
    number_text,
    text_file,
    whole,
    write_table,
)


def csv_text(blocks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Blocks of ids with a last column of numbers, written like a submission."""
    for number, block in enumerate(blocks):
        yield _csv_lines(block, header=number == 0)


def written_to(path: Path, blocks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Pass the blocks on. Once the last is taken, `path` holds them all. Only CSV is streamed."""
    if format_of(path) in ("json", "parquet"):
        rows = pd.concat(blocks, ignore_index=True)
        write_table(pa.Table.from_pandas(rows.astype({"user": str, "item": str})), path)
        yield rows
        return
    with text_file(path) as file:
        for number, block in enumerate(blocks):
            file.write(_csv_lines(block, header=number == 0))
            yield block


def _csv_lines(block: pd.DataFrame, header: bool) -> str:
    *sides, last = block.columns
    cells = [id_text(pd.Categorical(block[side]), ",") for side in sides]
    cells.append(number_text(block[last].to_numpy(np.float32)))
    return (",".join(block.columns) + "\n") * header + whole(joined([joined(cells, ","), "\n"]))
