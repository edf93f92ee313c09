"""The ways in which people's programs save one table."""

import numpy as np
import pandas as pd
import polars as pl


def _csv(**how):
    def save(frame, path):
        frame.to_csv(path := path.with_suffix(".csv"), **{"index": False} | how)
        return path

    return save


def _json(**how):
    def save(frame, path):
        frame.to_json(path := path.with_suffix(".json"), **how)
        return path

    return save


def excel(frame, path):
    frame.to_excel(path := path.with_suffix(".xlsx"), index=False)
    return path


def r(frame, path):
    """write.csv: row names from 1, quotes around text, TRUE and NA."""
    frame = frame.set_axis([str(n + 1) for n in range(len(frame))])
    truths = {
        name: frame[name].map({True: "TRUE", False: "FALSE"}) for name in frame.select_dtypes(bool)
    }
    return _csv(index=True, quoting=2, na_rep="NA")(frame.assign(**truths), path)


def numpy(frame, path):
    """savetxt, which takes numbers only."""
    if len(frame.select_dtypes("number").columns) < frame.shape[1]:
        return _csv(sep="\t")(frame, path)
    np.savetxt(path := path.with_suffix(".txt"), frame, header=" ".join(frame))
    return path


def parquet(frame, path):
    frame.to_parquet(path := path.with_suffix(".parquet"))
    return path


def polars_csv(frame, path):
    pl.from_pandas(frame).write_csv(path := path.with_suffix(".csv"))
    return path


SAVERS = {
    "pandas": _csv(),
    "pandas with its index": _csv(index=True),
    "pandas twice": lambda frame, path: _csv(index=True)(
        frame.reset_index(names="Unnamed: 0"), path
    ),
    "a European Excel": _csv(
        sep=";",
        decimal=",",
        date_format="%d.%m.%Y %H:%M",
        encoding="utf-8-sig",
        lineterminator="\r\n",
    ),
    "an American Excel": _csv(date_format="%m/%d/%Y %H:%M", lineterminator="\r\n"),
    "a workbook": excel,
    "R": r,
    "NumPy": numpy,
    "Polars": polars_csv,
    "a Polars frame": lambda frame, path: pl.from_pandas(frame),
    "an Arrow table": lambda frame, path: pl.from_pandas(frame).to_arrow(),
    "a pandas frame": lambda frame, path: frame,
    "Parquet": parquet,
    "JSON lines": _json(orient="records", lines=True, date_format="iso"),
    "JSON columns": _json(date_format="iso"),
    "JSON split": _json(orient="split", date_format="iso"),
}


def read_back(path):
    """A submission of any of those formats, with pandas alone."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    text = path.read_text("utf-8-sig")
    if path.suffix == ".json":
        how = {"lines": True} if "\n{" in text else {"orient": "split"} if '"data"' in text else {}
        return pd.read_json(path, dtype=False, **how)
    if text.startswith("#"):
        return pd.read_csv(path, sep=" ", comment="#", names=text.split("\n")[0].split()[1:])
    sep = max(";\t,", key=text.split("\n")[0].count)
    frame = pd.read_csv(path, sep=sep, dtype=str, encoding="utf-8-sig")
    return frame.apply(lambda cells: cells.str.replace(",", ".")) if sep == ";" else frame
