"""The probes of `recall` that plant many facts in one text, and ask them all against one cache."""

from collections.abc import Sequence
from functools import partial
from typing import get_args

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Result, Table
from eval.core import statistics
from eval.core.journal import Row
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.branches import Branch, score_branches
from tam.data.facts import Planted, text_of
from tam.data.wordings import Probe

PROBES: tuple[Probe, ...] = get_args(Probe)
POOLED = "facts"  # the name of all these probes together
TOKENS_PER_QUESTION = 512  # by default, of each probe


def example(planted: Planted, length: int, document: int) -> Row:
    row = {"probe": POOLED, "length": length, "document": document}
    return {**planted._asdict(), "row": row}


def ask(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, example: Row) -> Row:
    """One text's row: the loss on its filler, and every answer."""
    tokens, questions = example["tokens"], example["questions"]
    branches = [Branch(question.prompt, question.answer) for question in questions]
    scores = score_branches(model, tokens, branches, score_text=True)
    filler = scores.text.numpy()[example["is_filler"][1:]]
    answers = [
        {
            "probe": question.probe,
            "question": text_of(tokenizer, question.prompt).strip(),
            "answer": text_of(tokenizer, question.answer).strip(),
            "depth": question.position / len(tokens),
            "exact": float(answer.exact),
            "loss": answer.loss,
        }
        for question, answer in zip(questions, scores.answers, strict=True)
    ]
    return {
        **example["row"],
        "nll": -float(filler.sum()),
        "tokens": len(filler),
        "answers": answers,
    }


def _answers(texts: list[Row]) -> dict[str, list[Row]]:
    """All answers together, and then by probe."""
    answers = [
        {**answer, "id": f"{text['id']}/{number}", "length": text["length"]}
        for text in texts
        for number, answer in enumerate(text["answers"])
    ]
    by_probe = {probe: [a for a in answers if a["probe"] == probe] for probe in PROBES}
    return {name: own for name, own in ({POOLED: answers} | by_probe).items() if own}


def pairs(texts: list[Row]) -> Pairs:
    """The unit is a question: each has its own key, value and place."""
    measures = {
        f"{name}_{score}": {answer["id"]: (answer[score], 1.0) for answer in answers}
        for name, answers in _answers(texts).items()
        for score in ("exact", "loss")
    }
    filler = {text["id"]: (text["nll"] / text["tokens"], text["tokens"]) for text in texts}
    return measures | ({"filler_loss": filler} if texts else {})


def add_scores(result: Result, texts: list[Row], lengths: Sequence[int]) -> None:
    metrics, answers, lines = result.metrics, _answers(texts), []
    for name, own in answers.items():
        for score in ("exact", "loss"):
            metrics |= statistics.mean(f"{name}_{score}", [a[score] for a in own])
        for length in lengths:
            there = [a for a in own if a["length"] == length]
            labels = {score: f"{name}_{score}_{length}" for score in ("exact", "loss")}
            for score, label in labels.items():
                metrics |= statistics.mean(label, [a[score] for a in there])
            right = f"{sum(a['exact'] for a in there):.0f} of {len(there)}"
            lines.append((name, length, right, *(with_error(metrics, x) for x in labels.values())))
    fluency = statistics.perplexity(*([text[k] for text in texts] for k in ("nll", "tokens")))
    metrics |= {f"filler_{name}": value for name, value in fluency.items()}
    note = f"Perplexity of the text around the facts: {with_error(metrics, 'filler_perplexity')}"
    table = Table("Planted facts", ("probe", "length", "right", "exact", "loss"), lines, note)
    result.tables = [*(result.tables or []), table]


def add_map(
    result: Result, texts: list[Row], lengths: Sequence[int], depths: Sequence[float]
) -> None:
    """Exact answers by length, and by the nearest of `depths`. A cell with no fact is blank."""
    grid, answers = np.full((len(depths), len(lengths)), np.nan), _answers(texts)[POOLED]
    nearest = [np.abs(np.subtract(depths, a["depth"])).argmin() for a in answers]
    for row, column in np.ndindex(grid.shape):
        cell = (row, lengths[column])
        own = [
            a["exact"] for a, n in zip(answers, nearest, strict=True) if (n, a["length"]) == cell
        ]
        if own:
            label = f"{POOLED}_exact_{lengths[column]}_depth_{depths[row]}"
            result.metrics |= statistics.mean(label, own)
            grid[row, column] = result.metrics[label]
    result.figures[f"recall_{POOLED}"] = partial(
        plots.heatmap,
        grid,
        "Planted facts recalled exactly",
        ("input length", lengths),
        ("depth", depths),
        "share of answers",
        limits=(0, 1),
    )
