from functools import partial

import pytest

from eval.tasks.longcontext import metrics


@pytest.mark.parametrize(
    ("metric", "prediction", "gold", "score"),
    [
        (metrics.token_f1, "The cat, sat!", "a cat ran", 0.5),
        (metrics.exact_match, "Not mentioned.", "not  mentioned", 1),
        (metrics.rouge_l, "The cat sat", "the cat sat", 2 / 3),
        (metrics.chinese_f1, "北京，大学。", "北京", 2 / 3),
        (metrics.number_match, "Paragraph 3, not 13 or 3", "Paragraph 3", 2 / 3),
        (metrics.edit_similarity, "\n# no\nx = 12", "x = 1", 0.91),
        (partial(metrics.classification, classes=["a", "b", "ab", "c"]), "ab", "ab", 0.5),
    ],
)
def test_metrics(metric, prediction, gold, score):
    assert metric(prediction, gold) == pytest.approx(score, abs=1e-6)
