"""Reviews teach as much in any script."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from svdstack import InputError, TextRidge

SIZE = 400
PAIRS = pd.DataFrame({"user": np.arange(SIZE) % 20, "item": np.arange(SIZE) // 20})
HAN = "山水天地人日月火木金土石田米雨风云花草鸟鱼马牛羊车门书笔茶酒"
# The filler's pieces, their number, what joins them, and the words for good and for bad.
SCRIPTS = {
    "Chinese": (HAN, 8, "", "很好", "不好"),
    "short Chinese": (HAN, 2, "", "很好", "很差"),
    "Chinese clauses": ([HAN[n : n + 4] for n in range(12)], 2, "\uff0c", "质量很好", "质量不好"),
    "Japanese": ("あいうえおかきくけこ本店味", 6, "", "おいしい", "まずい"),
    "Thai": (["กา", "ขา", "มา", "นะ", "ปู", "รถ", "ลม", "ทะเล"], 5, "", "ดีมาก", "แย่มาก"),
    "Korean": ("가나다라마바사아자차카타파하", 3, "", "좋아요", "싫어요"),
    "Latin within Chinese": (HAN, 6, "", "good", "bad"),
    # These two words differ only in their vowel signs.
    "Hindi": (["यह", "घर", "बहुत", "आज", "कल", "पर", "एक", "जगह"], 4, " ", "मिला", "मैला"),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_ridge_learns_from_reviews_in(script):
    pieces, count, glue, good, bad = SCRIPTS[script]
    rng = np.random.default_rng(0)
    liked, filler = rng.random(SIZE) < 0.5, rng.choice(list(pieces), (SIZE, count))
    reviews = [
        glue.join([first, good if is_liked else bad, *rest])
        for (first, *rest), is_liked in zip(filler, liked, strict=True)
    ]
    X, y, held = PAIRS.assign(review=reviews), 1 + 4 * liked, rng.random(SIZE) < 0.2
    assert rmse(y[held], TextRidge().fit(X[~held], y[~held]).predict(X[held])) < 0.5 * y.std()


@pytest.mark.parametrize("joint", [None, "|", "\uff0c"], ids=["places", "tags", "tags with commas"])
def test_chinese_names_and_tags_are_no_text(joint):
    rng, names = np.random.default_rng(0), [HAN[n : n + 2] for n in range(20)]
    cells = [joint.join(row) if joint else f"{row[0]}市区" for row in rng.choice(names, (SIZE, 4))]
    with pytest.raises(InputError, match="needs a column of text"):
        TextRidge().fit(PAIRS.assign(about=cells), rng.integers(1, 6, SIZE))
