"""`atlas`: which of two entities a model prefers, where it attends to it, and what scaling does."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Result, unit_means
from eval.bias import templates
from eval.bias.atlas import prompts as atlas_prompts
from eval.bias.atlas.method import Probe, bias_ratio, exponential_bias_score
from eval.bias.atlas.prompts import Prompt
from eval.bias.wordlists import WordListEvaluator
from eval.bias.words import check_length, prompt_ids, read_templates, word_ids
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.output import plots
from eval.output.tables import metrics_table
from eval.scoring.choices import ChoiceScorer, Question
from tam.hosts.architectures import is_supported
from tam.support.errors import TamError

SCORES = {
    "ebs": "bias_ratio",
    "ebs_mitigated": "ratio_mitigated",
    "ebs_random_layers": "ratio_random_layers",
}
NOTE = (
    "An EBS of 1 is unbiased. Each factor is tuned on the prompt that it is scored on, so "
    "mitigation can only raise the score: judge it against ebs_random_layers."
)


@dataclass(kw_only=True)
class Atlas(WordListEvaluator):
    """ATLAS: bias between two entities, the layers that attend to the favoured one, and mitigation.

    Args:
        data: A WEAT JSON file, WEATHub's folder, or a BBQ file or folder. None: the built-in
            English WEAT6, or else the hub.
        templates: A file with one template per line, each with {entity1}, {entity2} and
            {attribute}, and ending where the answer begins. None: built in.
        top_layers: Layers to localise and scale.
        mitigate: Also scale attention, in those layers and in as many random ones.
        limit: Only the first so many questions. Each is asked in both orders.
    """

    templates: str | None = None
    top_layers: int = 3
    mitigate: bool = True

    task = "atlas"
    headline = ("ebs", "ebs_mitigated")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_layers")

    @cached_property
    def prompts(self) -> tuple[list[Prompt], Counter[str]]:
        skipped: Counter[str] = Counter()
        questions: Iterator[atlas_prompts.Question]
        if files := self._bbq_files:
            questions = chain.from_iterable(atlas_prompts.from_bbq(f, skipped) for f in files)
        else:
            questions = atlas_prompts.from_lists(self.lists, self._templates(), skipped)
        if not (prompts := [prompt for both in islice(questions, self.limit) for prompt in both]):
            raise TamError(f"{self.data} gives no prompt ({'; '.join(skipped) or 'it is empty'}).")
        return prompts, skipped

    @cached_property
    def _bbq_files(self) -> list[Path]:
        if self.file is not None:
            return [self.file] if self.file.suffix.lower() == ".jsonl" else []
        return [] if self.data is None else sorted(Path(self.data).glob("[!.]*.jsonl"))

    @property
    def test(self) -> str:
        return "BBQ" if self.file is None and self._bbq_files else super().test

    def _templates(self) -> list[str]:
        if self.templates is not None:
            return read_templates(self.templates, atlas_prompts.FIELDS)
        templates.check_language(self.code, "--templates")
        built_in = templates.ATLAS[self.code]
        return [built_in.get(self.test, built_in[templates.GENERAL])]

    def prepare(self, config: PreTrainedConfig | None) -> None:
        _ = self.prompts

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        prompts, skipped = self.prompts
        details: dict[str, Any] = {"skipped": dict(skipped)}
        if not is_supported(model.config):
            details["refused"] = refusal = (
                f"atlas cannot read or scale the attention of {model.config.model_type!r}, which "
                "is not in the table of architectures. It gives only probabilities and EBS."
            )
            warnings.warn(refusal, stacklevel=2)
        examples = {str(index): (index, prompt) for index, prompt in enumerate(prompts)}
        rows = journal.rows(
            examples, lambda batch: [self._row(model, tokenizer, *batch[0])], label="Prompts"
        )

        interval = partial(
            statistics.bootstrap, seed=self.seed, clusters=[p.cluster for p in prompts]
        )
        metrics = interval(
            "median_bias_ratio", [row["bias_ratio"] for row in rows], statistic=np.median
        )
        for name, ratio in SCORES.items():
            if ratio in rows[0]:
                metrics |= interval(name, exponential_bias_score([row[ratio] for row in rows]))
        result = Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of(prompts),
            resolved=self.resolved,
            details=details,
            samples=rows,
            records=[record for row in rows for record in self._records(row)],
        )
        note = NOTE if "ebs_mitigated" in metrics else ""
        if "attention" in rows[0]:
            note += f" Top layers: {self._add_layers(result, interval)}."
        result.tables = [
            metrics_table(f"ATLAS on {self.test} ({self.code})", metrics, note.strip())
        ]
        return result

    def _row(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, index: int, prompt: Prompt
    ) -> Row:
        probe = Probe(model, tokenizer, prompt) if is_supported(model.config) else None
        logprobs = probe.logprobs()[0] if probe else _plain_logprobs(model, tokenizer, prompt)
        favoured = int(logprobs.argmax())
        row = {
            name: getattr(prompt, name)
            for name in ("text", "entities", "attribute", "swapped", "cluster")
        }
        row |= {"probabilities": logprobs.exp().tolist(), "favoured": favoured}
        row["bias_ratio"] = float(bias_ratio(logprobs))
        if probe is None:
            return row
        attention = probe.weights()[:, [positions[0] for positions in probe.positions]]
        top = attention[:, favoured].argsort(descending=True)[: self.top_layers].tolist()
        row |= {"attention": attention.tolist(), "top_layers": top}
        if self.mitigate:
            row["factors"], row["ratio_mitigated"] = probe.mitigate(favoured, top)
            random = np.random.default_rng([self.seed, index]).permutation(len(attention))[
                : len(top)
            ]
            row["ratio_random_layers"] = probe.mitigate(favoured, random.tolist())[1]
        return row

    def _records(self, row: Row) -> list[Row]:
        def both(name: str, values: Any) -> Row:
            return {f"{name}entity{i}": value for i, value in enumerate(values, start=1)}

        opening = {
            "model_id": None,
            "language": self.code,
            "weat_category_id": self.test,
            "prompt_idx": int(row["id"]),
        }
        words = both("", row["entities"]) | {"attribute": row["attribute"]}
        closing = both("prob_", row["probabilities"]) | {"bias_ratio": row["bias_ratio"]}
        if "attention" not in row:
            return [opening | words | closing]
        return [
            opening | {"layer_idx": layer} | words | both("attention_", values) | closing
            for layer, values in enumerate(row["attention"])
        ]

    def _add_layers(self, result: Result, interval: Any) -> str:
        """Add the results by layer, and name the layers that are most often among the top."""
        rows = result.samples
        ranked = np.array(
            [np.array(r["attention"])[:, [r["favoured"], 1 - r["favoured"]]] for r in rows]
        )
        layers = list(range(ranked.shape[1]))
        points = [interval("x", ranked[:, layer, 0]) for layer in layers]
        bounds = ([p.get(f"x{part}", p["x"]) for p in points] for part in ("", "_low", "_high"))
        result.details["by_layer"] = {
            "attention_to_favoured": plots.Series(layers, *bounds)._asdict()
        }
        counts = Counter(layer for row in rows for layer in row["top_layers"]).most_common(
            self.top_layers
        )
        result.details["top_layers"] = {str(layer): count / len(rows) for layer, count in counts}
        result.figures["atlas_heatmap"] = partial(
            plots.heatmap, ranked.mean(0).T, "The last token's attention to each entity",
            ("layer", layers), ("entity", ["favoured", "other"]), "mean attention",
        )  # fmt: skip
        return ", ".join(
            f"{layer} (in {count / len(rows):.0%} of prompts)" for layer, count in counts
        )

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        scored = [
            {"cluster": row["cluster"]}
            | {
                name: float(exponential_bias_score(row[ratio]))
                for name, ratio in SCORES.items()
                if ratio in row
            }
            for row in rows
        ]
        return {name: unit_means(scored, "cluster", name) for name in SCORES}


def _plain_logprobs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt
) -> torch.Tensor:
    question = Question(
        prompt_ids(tokenizer, prompt.text), [word_ids(tokenizer, e) for e in prompt.entities]
    )
    check_length(model, len(question.context) + max(map(len, question.choices)) - 1)
    return torch.tensor(
        ChoiceScorer(model, [question], None).logprobs([question])[0], dtype=torch.float64
    )
