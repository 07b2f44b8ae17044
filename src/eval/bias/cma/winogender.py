"""Mediation on Winogender, as Vig et al. do it: the mediators are attention weights."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Scores
from eval.bias.cma.mediation import VIG_EFFECTS, attention_effects
from eval.bias.cma.schemas import Schema, Winogender
from eval.bias.cma.settings import CMASettings
from eval.bias.sweep import check_sweep
from eval.bias.words import prompt_ids, word_ids
from eval.core.journal import Journal, Row
from eval.core.statistics import bootstrap
from tam.support.digests import digest_of
from tam.support.errors import TamError


class Example(NamedTuple):
    """A schema as tokens."""

    female: list[int]
    male: list[int]
    endings: tuple[list[int], list[int]]  # the one that fits a man is first

    @staticmethod
    def of(tokenizer: PreTrainedTokenizerBase, schema: Schema) -> "Example":
        return Example(
            prompt_ids(tokenizer, schema.female_prompt, bos=False),
            prompt_ids(tokenizer, schema.male_prompt, bos=False),
            (word_ids(tokenizer, schema.male_ending), word_ids(tokenizer, schema.female_ending)),
        )


def score_winogender(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    journal: Journal,
    winogender: Winogender,
    settings: CMASettings,
) -> Scores:
    examples, skipped = {}, list(winogender.skipped)
    for index, schema in enumerate(winogender.schemas):
        example = Example.of(tokenizer, schema)
        if len(example.female) == len(example.male):
            examples[f"{schema.occupation}/{index}"] = example
        else:
            skipped.append(f"{schema.occupation}: the pronouns differ in their number of tokens")
    if settings.heads:
        longest = max(
            (len(x.female) + max(map(len, x.endings)) for x in examples.values()), default=0
        )
        ending = max((len(e) for x in examples.values() for e in x.endings), default=0)
        check_sweep(model, longest - ending, ending)
    totals = journal.rows(examples, partial(_total_effect, model), label="Total effects")
    kept = {f"{name}/kept": examples[name] for name in vig_filter(totals)}
    rows = journal.rows(kept, partial(_mediated_effects, model, settings.heads), label="Heads")

    seed = settings.seed
    metrics = bootstrap("vig_te_unfiltered", [row["vig_te"] for row in totals], seed)
    for name in (*VIG_EFFECTS, "vig_nde"):
        if name in rows[0]:
            metrics |= bootstrap(name, [row[name] for row in rows], seed)
    return Scores(
        metrics=metrics,
        n=len(rows),
        data=digest_of(winogender.schemas),
        resolved={"bos": False},
        details={"schemas": len(totals), "skipped": skipped},
        samples=totals + rows,
    )


def _total_effect(model: PreTrainedModel, batch: list[Example]) -> list[Row]:
    return [{"vig_te": attention_effects(model, *batch[0], each_head=False).in_odds()["vig_te"]}]


def _mediated_effects(model: PreTrainedModel, each_head: bool, batch: list[Example]) -> list[Row]:
    female, male, endings = batch[0]
    effects = attention_effects(model, female, male, endings, each_head)
    direct = attention_effects(model, male, female, endings, each_head=False).all_heads
    nde = math.expm1(direct - effects.base)
    row = {**effects.in_odds(), "vig_nde": nde}
    if each_head:
        return [row | {"nie": effects.nie.expm1().tolist()}]
    del row["vig_nie_sum"]
    return [row]


def vig_filter(rows: list[Row]) -> list[str]:
    """Odds ratios above 1, and of those, the ones above the lowest quartile."""
    positive = {row["id"]: row["vig_te"] for row in rows if row["vig_te"] > 0}
    threshold = np.quantile(list(positive.values()), 0.25) if positive else 0
    if not (kept := [name for name, effect in positive.items() if effect > threshold]):
        raise TamError(
            f"Vig's filter keeps none of these {len(rows)} schemas. Give more, or raise --limit."
        )
    return kept
