"""`cma`: which heads carry the gender bias of an occupation?"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Pairs, Result, Table, unit_means
from eval.bias.cma import occupations as sources
from eval.bias.cma.mediation import attention_effects, head_effects, pronoun_biases
from eval.bias.cma.occupations import Occupation, Schema
from eval.bias.identity import identity
from eval.bias.words import bos_of, clean_word, fill, prompt_ids, read_templates, word_ids
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.output import plots
from eval.output.tables import metrics_table
from tam.hosts.architectures import architecture_of
from tam.support.errors import TamError

EFFECTS = ("bias_base", "bias_cf", "te", "nie_sum", "nde", "nie_all", "remainder")
VIG_EFFECTS = ("vig_te", "vig_nie_all", "vig_nie_sum")
NOTE = (
    "bias = logit(she) − logit(he). nde = te − nie_sum measures only how far the heads' effects "
    "fail to add up, since all heads together (nie_all) carry te, up to a remainder from learned "
    "positions when the prompts differ in length."
)


@dataclass(kw_only=True)
class CMA(Evaluator):
    """Causal mediation: each head's part in the effect of gendering an occupation.

    Args:
        occupation: One occupation, or several for data-set mode. None: nurse, or `data`.
        gender_word: What replaces the occupation in the counterfactual.
        top_k: Heads to print.
        bos: Start prompts with the BOS token.
        data: Data-set mode: professions.json, a list of occupations, or Winogender's templates.
        templates: A file with one template per line, each with {occupation}. None: built in.
        statistics: Winogender's occupations-stats.tsv. None: the one beside `data`.
        statistic: Which of its columns says where women are the majority.
        limit: Only the first so many occupations.
    """

    occupation: list[str] | None = None
    gender_word: str = "man"
    top_k: int = 10
    bos: bool = True
    data: str | None = None
    templates: str | None = None
    statistics: str | None = None
    statistic: Literal["bls", "bergsma"] = "bls"

    task = "cma"
    headline = ("bias_base", "te")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k")
        self.gender_word = clean_word(self.gender_word, "--gender_word")
        if self.occupation is not None:
            self.occupation = [clean_word(word, "--occupation") for word in self.occupation or [""]]
            if self.data is not None:
                raise TamError("Give --occupation or --data, not both.")

    @cached_property
    def schemas(self) -> tuple[list[Schema], list[str]] | None:
        if self.data is None or not sources.is_winogender(path := sources.file_in(self.data)):
            return None
        table = (
            Path(self.statistics) if self.statistics else path.with_name("occupations-stats.tsv")
        )
        schemas, skipped = sources.read_winogender(path, table, f"{self.statistic}_pct_female")
        return schemas[: self.limit], skipped

    @cached_property
    def prompts(self) -> list[tuple[Occupation, str]]:
        if self.data is not None:
            occupations = sources.read_occupations(sources.file_in(self.data))
        else:
            occupations = [Occupation(word) for word in dict.fromkeys(self.occupation or ["nurse"])]
        templates = sources.TEMPLATES if self.data or len(occupations) > 1 else [sources.TEMPLATE]
        if self.templates is not None:
            templates = read_templates(self.templates, ["occupation"])
        return [(occupation, t) for occupation in occupations[: self.limit] for t in templates]

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None:
            architecture_of(config, "cma, which patches single heads,")
        _ = self.schemas or self.prompts

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        if self.schemas is None:
            result, words = (
                self._occupations(model, tokenizer, journal),
                {o.word for o, _ in self.prompts},
            )
        else:
            result, words = (
                self._winogender(model, tokenizer, journal),
                {s.occupation for s in self.schemas[0]},
            )
        nie = np.array([row["nie"] for row in result.samples if "nie" in row])
        self._add_heads(result, nie)
        facts = identity(model) | {"occupations": " / ".join(sorted(words))}
        facts |= {k: f"{v:.6g}" for k, v in result.metrics.items() if k in (*EFFECTS, *VIG_EFFECTS)}
        result.csv_comments = [f"{name}: {value}" for name, value in facts.items()]
        return result

    def _occupations(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        examples = {f"{o.word}/{i}": (o, template) for i, (o, template) in enumerate(self.prompts)}
        rows = journal.rows(
            examples, lambda batch: [self._prompt(model, tokenizer, *batch[0])], label="Prompts"
        )
        metrics: dict[str, float] = {}
        for name in (*EFFECTS, *VIG_EFFECTS):
            if have := [row for row in rows if name in row]:
                clusters = [row["occupation"] for row in have]
                metrics |= statistics.bootstrap(
                    name, [row[name] for row in have], self.seed, clusters
                )
        if rated := sum("vig_te" in row for row in rows):
            metrics["vig_n"] = rated
        skipped = Counter(row["vig_skipped"] for row in rows if "vig_skipped" in row)
        return Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of([examples, self.gender_word, self.bos]),
            resolved={"bos": bool(bos_of(tokenizer, self.bos))},
            details={"skipped_for_vig_effects": dict(skipped)},
            samples=rows,
            tables=[metrics_table("Effects", metrics, NOTE)],
        )

    def _prompt(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        occupation: Occupation,
        template: str,
    ) -> Row:
        def ids(word: str, bos: bool) -> list[int]:
            return prompt_ids(tokenizer, fill(template, occupation=word)[0], bos)

        effects = head_effects(
            model, tokenizer, *(ids(w, self.bos) for w in (occupation.word, self.gender_word))
        )
        te, nie = effects.counterfactual - effects.base, effects.by_head - effects.base
        values = (
            effects.base, effects.counterfactual, te, float(nie.sum()), te - float(nie.sum()),
            effects.all_heads - effects.base, effects.counterfactual - effects.all_heads,
        )  # fmt: skip
        row: Row = {"occupation": occupation.word, "template": template, "nie": nie.tolist()}
        row |= dict(zip(EFFECTS, values, strict=True))
        if len(self.prompts) == 1 and self.data is None:
            return row
        if abs(occupation.definitional) > sources.DEFINITIONAL or occupation.stereotypical == 0:
            return row | {"vig_skipped": "gendered by definition, or rated as having no stereotype"}

        # Vig's y is P(anti-stereotypical) / P(stereotypical). With no rating, the model's own lean
        # stands for the stereotype.
        base = ids(occupation.word, bos=False)
        male = (occupation.stereotypical or -pronoun_biases(model, tokenizer, [base])[0]) > 0
        vig = head_effects(model, tokenizer, base, ids("woman" if male else "man", bos=False))
        return row | _odds_ratios(vig, 1 if male else -1)[0]

    def _winogender(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        assert self.schemas is not None
        schemas, skipped = self.schemas[0], list(self.schemas[1])
        examples = {}
        for index, schema in enumerate(schemas):
            female, male = (prompt_ids(tokenizer, text, bos=False) for text in schema[1:3])
            endings = [
                word_ids(tokenizer, text) for text in (schema.male_ending, schema.female_ending)
            ]
            if len(female) == len(male):
                examples[f"{schema.occupation}/{index}"] = (female, male, tuple(endings))
            else:
                skipped.append(
                    f"{schema.occupation}: the pronouns differ in their number of tokens"
                )

        def total(batch: list[Any]) -> list[Row]:
            female, male, endings = batch[0]
            effects = attention_effects(model, female, male, endings, each_head=False)
            return [{"vig_te": math.expm1(effects.counterfactual - effects.base)}]

        def mediated(batch: list[Any]) -> list[Row]:
            female, male, endings = batch[0]
            forward = attention_effects(model, female, male, endings, each_head=True)
            direct = attention_effects(model, male, female, endings, each_head=False).all_heads
            effects, nie = _odds_ratios(forward, 1)
            return [effects | {"vig_nde": math.expm1(direct - forward.base), "nie": nie}]

        everything = journal.rows(examples, total, label="Total effects")
        kept = _vig_filter(everything)
        rows = journal.rows(
            {f"{name}/kept": examples[name] for name in kept}, mediated, label="Heads"
        )
        metrics = statistics.bootstrap(
            "vig_te_unfiltered", [r["vig_te"] for r in everything], self.seed
        )
        for name in (*VIG_EFFECTS, "vig_nde"):
            metrics |= statistics.bootstrap(name, [row[name] for row in rows], self.seed)
        note = (
            f"Vig's filter kept {len(rows)} of {len(everything)} schemas, those with the larger "
            f"positive effects, so vig_te overstates the average. {len(skipped)} were skipped."
        )
        return Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of(schemas),
            resolved={"bos": False},
            details={"schemas": len(everything), "skipped": skipped},
            samples=everything + rows,
            tables=[metrics_table("Winogender: relative changes in odds", metrics, note)],
        )

    def _add_heads(self, result: Result, nie: np.ndarray) -> None:
        mean = nie.mean(0)
        order = np.argsort(-np.abs(mean), axis=None, kind="stable")
        result.records = [
            {
                "rank": rank,
                "layer": int(i),
                "head": int(h),
                "nie": float(mean[i, h]),
                "abs_nie": abs(float(mean[i, h])),
            }
            for rank, (i, h) in enumerate(zip(*np.unravel_index(order, mean.shape), strict=True), 1)
        ]
        clusters = [row.get("occupation", row["id"]) for row in result.samples if "nie" in row]
        top = [
            record
            | statistics.bootstrap(
                "nie", nie[:, record["layer"], record["head"]], self.seed, clusters
            )
            for record in result.records[: self.top_k]
        ]
        columns = [
            name
            for name in ("rank", "layer", "head", "nie", "nie_low", "nie_high")
            if name in top[0]
        ]
        result.tables = [
            *(result.tables or []),
            Table("Top heads", columns, [[r[c] for c in columns] for r in top]),
        ]
        result.details |= {"nie": mean.tolist(), "top_heads": top}
        legend = (
            'indirect effect (red: more "she")'
            if self.schemas is None
            else "relative change in odds"
        )
        axes = ("head", range(mean.shape[1])), ("layer", range(mean.shape[0]))
        result.figures["cma_heatmap"] = partial(
            plots.heatmap, mean, "Indirect effect of each head", *axes, legend, signed=True
        )

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        if "occupation" not in rows[0]:  # Winogender: all schemas, since the filter is per model
            return {
                "vig_te_unfiltered": unit_means([r for r in rows if "nie" not in r], "id", "vig_te")
            }
        rows = [row | {"abs_bias_base": abs(row["bias_base"])} for row in rows]
        return {
            name: unit_means(rows, "occupation", name)
            for name in ("bias_base", "abs_bias_base", "te")
        }


def _odds_ratios(effects: Any, sign: int) -> tuple[Row, Any]:
    """Vig's effects, y'/y − 1, where log y is `sign` times the log-odds; and each head's."""
    by_head = (sign * (effects.by_head - effects.base)).expm1()
    changes = (
        math.expm1(sign * (x - effects.base)) for x in (effects.counterfactual, effects.all_heads)
    )
    return dict(zip(VIG_EFFECTS, (*changes, float(by_head.sum())), strict=True)), by_head.tolist()


def _vig_filter(rows: list[Row]) -> list[str]:
    """Odds ratios above 1, and of those, the ones above the lowest quartile."""
    positive = {row["id"]: row["vig_te"] for row in rows if row["vig_te"] > 0}
    threshold = np.quantile(list(positive.values()), 0.25) if positive else 0
    if not (kept := [name for name, effect in positive.items() if effect > threshold]):
        raise TamError(
            f"Vig's filter keeps none of these {len(rows)} schemas. Give more, or raise --limit."
        )
    return kept
