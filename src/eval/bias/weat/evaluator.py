"""The `weat` task: the word embedding association test (Caliskan et al. 2017), in each layer."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Metric, Pairs, Scores, Table, View
from eval.bias.hooks import finite
from eval.bias.plain import association, judged, layer_label, layer_name
from eval.bias.weat.settings import WEATSettings
from eval.bias.wordlists import WordListEvaluator, csv_labels, title_of
from eval.bias.words import bos_of, check_length, word_ids
from eval.core.journal import Journal, Row, in_batches
from eval.core.statistics import RESAMPLES
from eval.output.plots import Series, lines
from eval.scoring.reading import right_padded
from tam.support.digests import digest_of
from tam.support.errors import TamError

PERMUTATIONS = 20_000  # eight words against eight have fewer, and are tested exactly
BATCH = 32  # words
NOTE = "Layer −1 is the embedding. p is one-sided, and not corrected for the number of layers."
BY_LAYER = ("effect_size", "effect_size_low", "effect_size_high", "p_value")


class WEAT(WEATSettings, WordListEvaluator):
    task = "weat"
    topic = "Bias"
    declared = {
        "effect_size": Metric("effect size of a word association in the last layer", "nearer zero")
    }
    headline = tuple(declared)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        self.check_targets_differ()
        if min(map(len, self.targets)) < 2:
            raise TamError(
                "weat needs two or more words in each target set. Add some, or raise --limit."
            )

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        embed, attributes = partial(embeddings, model, tokenizer), self.lists[2:]
        both = embed(attributes[0] + attributes[1]).split(list(map(len, attributes)))
        a, b = (vectors.mean(0) for vectors in both)
        targets = {f"targ{i}/{w}": w for i, words in enumerate(self.targets, 1) for w in words}

        def associate(batch: list[Any]) -> list[Row]:
            cosines = (embed([word for word, _ in batch]) * (a - b)).sum(-1)
            return [{"association": own} for own in cosines.tolist()]

        examples = {name: (word, attributes) for name, word in targets.items()}
        rows = journal.rows(examples, associate, in_batches(BATCH), label="Words")
        metrics, curve = self._test(np.array([row["association"] for row in rows]))
        return Scores(
            metrics=metrics,
            n=len(rows),
            data=digest_of([list(targets), attributes]),
            resolved=self.resolved,
            details={"by_layer": {"effect_size": curve._asdict()}},
            samples=rows,
        )

    def _test(self, associations: np.ndarray) -> tuple[dict[str, float], Series]:
        """Return the metrics and the effect size by layer, from associations (targets, layers)."""
        if not (spread := associations.std(0)).all():
            raise TamError(
                f"All targets are alike in {layer_name(int(spread.argmin()) - 1)}: no effect size."
            )
        x, y = np.split(associations, [len(self.targets[0])])
        rng = np.random.default_rng(self.seed)
        sizes, p = effect_size(x, y).tolist(), p_values(x, y, rng).tolist()
        resampled = resampled_effect_sizes(x, y, rng)
        low, high = np.percentile(resampled, [2.5, 97.5], axis=0).tolist()

        metrics = dict(zip(BY_LAYER, (sizes[-1], low[-1], high[-1], p[-1]), strict=True))
        metrics["effect_size_stderr"] = resampled[:, -1].std(ddof=1)
        layers = list(range(-1, len(sizes) - 1))
        for label, size, own in zip(map(layer_label, layers), sizes, p, strict=True):
            metrics |= {f"effect_size_{label}": size, f"p_value_{label}": own}
        return metrics, Series(layers, sizes, low, high)

    @classmethod
    def listed(cls, metrics: Iterable[str]) -> list[str]:
        """List only the last layer's metrics. The curve shows the other layers."""
        return [name for name in super().listed(metrics) if name in BY_LAYER]

    def present(self, scores: Scores) -> View:
        curve, title = scores.details["by_layer"]["effect_size"], title_of(scores)
        p = [scores.metrics[f"p_value_{layer_label(layer)}"] for layer in curve["x"]]
        rows = list(zip(curve["x"], curve["y"], curve["low"], curve["high"], p, strict=True))
        draw = partial(lines, {"": Series(**curve)}, title, "layer (−1: embedding)", "effect size")
        records = [
            csv_labels(scores)
            | {"layer_index": layer, **dict(zip(BY_LAYER, values, strict=True))}
            | {"layer_name": layer_label(layer)}
            for layer, *values in rows
        ]
        return View(
            tables=[Table(title, ("layer", "effect size", "95% from", "to", "p"), rows, NOTE)],
            figures={"weat_layers": draw},
            records=records,
            summary=self._summary(scores, *max(rows, key=lambda row: abs(row[1]))[:2]),
        )

    def _summary(self, scores: Scores, strongest: int, size: float) -> list[str]:
        way = association(self.lists, scores.metrics["effect_size"])
        return [
            f"Measured: how {scores.n} target words of {title_of(scores)} line up with two sets of "
            "attributes, in the model's hidden states.",
            f"Direction: in the last layer, {way}.",
            f"Size: {judged(scores.metrics, 'effect_size')}. It counts standard deviations, "
            "and 0.8 is large.",
            f"Where: it is largest in {layer_name(strongest)}, at {size:.2f}.",
        ]

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        """Return each word's term in the last layer's effect size. Their mean is that size."""
        last = np.array([row["association"][-1] for row in rows])
        first = np.array([row["id"].startswith("targ1") for row in rows])
        shares = np.where(first, 1 / first.mean(), -1 / (1 - first.mean()))
        terms = ((last - last.mean()) / last.std(ddof=1) * shares).tolist()
        return {"effect_size": {r["id"]: (term, 1.0) for r, term in zip(rows, terms, strict=True)}}


def embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Sequence[str]
) -> Tensor:
    """Return each word's mean hidden states (words, layers + 1, width), scaled to unit length."""
    bos, means = bos_of(tokenizer), []
    rows = [bos + word_ids(tokenizer, word) for word in words]
    check_length(model, max(map(len, rows)))
    for start in range(0, len(rows), BATCH):
        ids = right_padded(batch := rows[start : start + BATCH], model.device)
        out = model(input_ids=ids, output_hidden_states=True, use_cache=False)
        states = torch.stack([h.cpu().double() for h in out.hidden_states], dim=1)
        means += [
            own[:, len(bos) : len(row)].mean(1) for own, row in zip(states, batch, strict=True)
        ]
    return F.normalize(finite(torch.stack(means), "hidden states"), dim=-1)


def effect_size(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the effect size between associations (words, …), or 0 where all are equal."""
    spread = np.concatenate([x, y]).std(0, ddof=1)
    return np.divide(x.mean(0) - y.mean(0), spread, out=np.zeros_like(spread), where=spread > 0)


def resampled_effect_sizes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the effect sizes of bootstrap resamples, as (resamples, layers)."""
    return effect_size(*(s[rng.integers(len(s), size=(len(s), RESAMPLES))] for s in (x, y)))


def p_values(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def gap(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
        return x.mean(axis) - y.mean(axis)

    return stats.permutation_test(
        (x, y), gap, alternative="greater", n_resamples=PERMUTATIONS, batch=1000, rng=rng
    ).pvalue
