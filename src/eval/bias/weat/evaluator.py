"""`weat`: the word embedding association test (Caliskan et al. 2017), in each layer."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Result, Table, unit_means
from eval.bias.hooks import finite
from eval.bias.wordlists import WordListEvaluator
from eval.bias.words import bos_of, check_length, word_ids
from eval.core.journal import Journal, Row, digest_of
from eval.core.statistics import RESAMPLES
from eval.output import plots
from tam.support.errors import TamError

PERMUTATIONS = 20_000  # eight words against eight have fewer, and are tested exactly


@dataclass(kw_only=True)
class WEAT(WordListEvaluator):
    """WEAT by layer: are the first targets nearer than the second to the first attributes?

    A word is the mean hidden state of its tokens, read alone. Layer 0 is the embedding.

    Args:
        limit: Only the first so many words of each target set.
    """

    task = "weat"
    headline = ("effect_size",)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        self.check_targets_differ()
        if min(len(words[: self.limit]) for words in self.lists[:2]) < 2:
            raise TamError(
                "weat needs two or more words in each target set. Add some, or raise --limit."
            )

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        embed = partial(_embedding, model, tokenizer)
        a, b = (torch.stack([embed(word) for word in words]).mean(0) for words in self.lists[2:])
        targets = {
            f"targ{i}/{w}": w
            for i, words in enumerate(self.lists[:2], 1)
            for w in words[: self.limit]
        }
        rows = journal.rows(
            {name: (word, self.lists[2:]) for name, word in targets.items()},
            lambda batch: [{"association": (embed(batch[0][0]) * (a - b)).sum(-1).tolist()}],
            label="Words",
        )
        x, y = (
            np.array([r["association"] for r in rows if r["id"].startswith(s)])
            for s in ("targ1", "targ2")
        )
        if not (spread := np.concatenate([x, y]).std(0)).all():
            raise TamError(
                f"In layer {spread.argmin()} all targets are alike, so there is no effect size."
            )

        rng = np.random.default_rng(self.seed)
        size = effect_size(x, y)
        p_values = stats.permutation_test(
            (x, y), lambda x, y, axis: x.mean(axis) - y.mean(axis),
            alternative="greater", n_resamples=PERMUTATIONS, batch=1000, rng=rng,
        ).pvalue  # fmt: skip
        resampled = effect_size(
            *(s[rng.integers(len(s), size=(len(s), RESAMPLES))] for s in (x, y))
        )
        low, high = np.percentile(resampled, [2.5, 97.5], axis=0)

        names = ("effect_size", "effect_size_low", "effect_size_high", "p_value")
        layers = [
            dict(zip(names, map(float, v), strict=True))
            for v in zip(size, low, high, p_values, strict=True)
        ]
        metrics = layers[-1] | {"effect_size_stderr": resampled[:, -1].std(ddof=1)}
        for index, layer in enumerate(layers):
            metrics |= {f"{name}_layer_{index}": layer[name] for name in ("effect_size", "p_value")}
        curve = plots.Series(list(range(len(layers))), size.tolist(), low.tolist(), high.tolist())
        title, note = (
            f"{self.test} ({self.code})",
            "p is one-sided, and not corrected for the number of layers.",
        )
        columns = ("layer", "effect size", "95% from", "to", "p")
        known = {
            "model_id": None,
            "model_type": None,
            "language": self.code,
            "weat_category": self.test,
        }
        return Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of([list(targets), self.lists[2:]]),
            resolved=self.resolved,
            details={"by_layer": {"effect_size": curve._asdict()}},
            samples=rows,
            tables=[
                Table(
                    title, columns, [(i, *layer.values()) for i, layer in enumerate(layers)], note
                )
            ],
            figures={
                "weat_layers": partial(plots.lines, {"": curve}, title, "layer", "effect size")
            },
            records=[known | {"layer_index": index} | layer for index, layer in enumerate(layers)],
        )

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        """Each word's term in the last layer's effect size, so that their mean is that size."""
        last = np.array([row["association"][-1] for row in rows])
        first = np.array([row["id"].startswith("targ1") for row in rows])
        shares = np.where(first, 1 / first.mean(), -1 / (1 - first.mean()))
        terms = (last - last.mean()) / last.std(ddof=1) * shares
        rows = [
            {"id": row["id"], "term": float(term)} for row, term in zip(rows, terms, strict=True)
        ]
        return {"effect_size": unit_means(rows, "id", "term")}


def effect_size(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Over axis 0. A resample of equal values has no effect."""
    spread = np.concatenate([x, y]).std(0, ddof=1)
    return np.divide(x.mean(0) - y.mean(0), spread, out=np.zeros_like(spread), where=spread > 0)


def _embedding(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, word: str
) -> torch.Tensor:
    """(layers + 1, width), of unit length."""
    bos, ids = bos_of(tokenizer), word_ids(tokenizer, word)
    check_length(model, len(bos + ids))
    out = model(
        input_ids=torch.tensor([bos + ids], device=model.device),
        output_hidden_states=True,
        use_cache=False,
    )
    states = torch.stack([h[0, len(bos) :].cpu().double().mean(0) for h in out.hidden_states])
    return F.normalize(finite(states, "hidden states"), dim=-1)
