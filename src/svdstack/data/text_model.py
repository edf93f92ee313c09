"""Encoding texts as vectors with a sentence-transformers model, which is an optional extra."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.stored import Sizes, require, stored
from svdstack.errors import InputError

_SAMPLE = "A short text, whose vector tells one model from another: 0123456789!"
_ROUNDING = 1e-3  # by which processors and versions of PyTorch may differ


@stored("TextModel")
@dataclass(frozen=True, eq=False)
class TextModel:
    """Which model encoded a column. A model file holds this, and not the model's weights."""

    name: str
    """Its name on the Hugging Face Hub, or its folder."""
    sample: Floats
    """Its vector of a fixed text."""

    def encode(self, texts: Sequence[str]) -> Floats:
        """Encode later rows. The name may be from anybody's file, so nothing is downloaded."""
        if not texts:
            return np.empty((0, len(self.sample)), np.float32)
        encoder = _on_this_machine(self.name, self.sample.tobytes())
        now = encoder.model.sample
        if now.shape != self.sample.shape or np.abs(now - self.sample).max() > _ROUNDING:
            _on_this_machine.cache_clear()
            raise InputError(
                f"The text model {self.name} is no longer the one that this model was trained "
                "with. Restore it, or train again."
            )
        return encoder.encode(texts)

    def check(self, sizes: Sizes) -> None:
        require(self.sample.ndim == 1 and len(self.sample), "the text model has no vector")


class TextEncoder:
    """A loaded model. It runs on the CPU, and gives vectors of length one."""

    def __init__(self, name: str, *, download: bool) -> None:
        self._network = _load(name, download)
        self.model = TextModel(name, self.encode([_SAMPLE])[0])
        self.max_tokens: int | None = self._network.max_seq_length

    def encode(self, texts: Sequence[str], n_threads: int = 1) -> Floats:
        """A row for each text.

        Each text goes through the network alone and on one thread. In a batch, its padding and
        the matrices' shapes would make its last bits depend on the other texts.
        """
        import torch

        before = torch.get_num_threads()
        pool = ThreadPoolExecutor(n_threads, "svdstack-text", torch.set_num_threads, (1,))
        try:
            return np.nan_to_num(np.array(list(pool.map(self._vector, texts)), np.float32))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(before)

    def _vector(self, text: str) -> Floats:
        (vector,) = self._network.encode([text], show_progress_bar=False, normalize_embeddings=True)
        return np.asarray(vector)


def check_is_installed() -> None:
    if not find_spec("sentence_transformers"):
        raise InputError(
            'A text model needs sentence-transformers, which `pip install ".[text]"` in '
            "svdstack's checkout adds."
        )


@lru_cache(maxsize=1)
def _on_this_machine(name: str, sample: bytes) -> TextEncoder:
    """`sample` is only part of the key, for a folder that was given another model meanwhile."""
    return TextEncoder(name, download=False)


def _load(name: str, download: bool) -> Any:
    check_is_installed()
    from sentence_transformers import SentenceTransformer

    def load(local: bool) -> Any:
        return SentenceTransformer(
            name, device="cpu", trust_remote_code=False, local_files_only=local
        )

    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"The text model {name} cannot be loaded: there is no such folder.")
    try:
        with _quiet():
            # The copy on this machine comes first, so that a run needs the network only once.
            try:
                return load(local=True)
            except Exception:
                if not download or Path(name).is_dir():
                    raise
            return load(local=False)
    except Exception as error:  # The Hub, transformers and PyTorch each have their own errors.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
        advice = (
            "Give a folder, or a name on huggingface.co such as "
            "sentence-transformers/all-MiniLM-L6-v2. A model's own code is never run."
            if download
            else "A saved model downloads nothing: if you trust that name, fetch it with "
            "`hf download NAME`."
        )
        raise InputError(f"The text model {name} cannot be loaded: {reason}. {advice}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep the libraries' notes and their bar for loading weights out of a run's own lines."""
    from transformers.utils import logging as theirs

    logger, had_bar = logging.getLogger("sentence_transformers"), theirs.is_progress_bar_enabled()
    level = logger.level
    logger.setLevel(logging.ERROR)
    theirs.disable_progress_bar()
    try:
        yield
    finally:
        logger.setLevel(level)
        if had_bar:
            theirs.enable_progress_bar()
