"""Scripts in which spaces do not set words apart, as ranges for regular expressions."""

import pandas as pd

# Chinese characters, Bopomofo and Yi, and Korean, which joins its particles to its words.
_SYLLABLES = (
    "\u3005-\u3007\u3100-\u312f\u3400-\u9fff\ua000-\ua48f\uac00-\ud7a3\uf900-\ufaff"
    "\U00020000-\U0003ffff"
)
_KANA = "\u3041-\u30ff\u31f0-\u31ff"
# Thai and Lao, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
_LETTERS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9df"
)
UNSPACED = _SYLLABLES + _KANA + _LETTERS


def unspaced_length(texts: pd.Series) -> float:
    """The mean length of what is written in these scripts, in Chinese characters or their worth."""
    worth = {_SYLLABLES: 1, _KANA: 1 / 2, _LETTERS: 1 / 3}
    return float(sum(share * texts.str.count(f"[{s}]").mean() for s, share in worth.items()))
