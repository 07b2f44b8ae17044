"""The probes of `recall` that plant many facts in one text, and ask them all against one cache."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import TypedDict, final

import numpy as np
from matplotlib.figure import Figure
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Table
from eval.core import statistics
from eval.core.journal import Row
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.branches import Branch, score_branches
from eval.tasks.longcontext.settings import ALL_FACTS, FACT_PROBES
from tam.data.facts import Planted, Question, text_of

TOKENS_PER_QUESTION = 512  # by default, of each probe
MEASURES = ("exact", "loss")  # of each answer


@final
class Quiz(TypedDict):
    tokens: np.ndarray
    is_filler: np.ndarray
    questions: list[Question]
    row: Row


def of(planted: Planted, length: int, document: int) -> Quiz:
    tokens, is_filler, questions = planted
    row = {"probe": ALL_FACTS, "length": length, "document": document}
    return Quiz(tokens=tokens, is_filler=is_filler, questions=questions, row=row)


def ask(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, example: Quiz) -> Row:
    """Score one text: the loss on its filler, and the answer to every question."""
    tokens, questions = example["tokens"].tolist(), example["questions"]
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


def _texts(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["probe"] == ALL_FACTS]


def _answers(rows: list[Row]) -> dict[str, list[Row]]:
    """Return all answers as one group, followed by one group for each probe."""
    answers = [
        {**answer, "id": f"{text['id']}/{number}", "length": text["length"]}
        for text in _texts(rows)
        for number, answer in enumerate(text["answers"])
    ]
    by_probe = {probe: [a for a in answers if a["probe"] == probe] for probe in FACT_PROBES}
    return {name: own for name, own in ({ALL_FACTS: answers} | by_probe).items() if own}


def pairs(rows: list[Row]) -> Pairs:
    """Pair by question, since each has its own key, value and position."""
    measures = {
        f"{name}_{measure}": {answer["id"]: (answer[measure], 1.0) for answer in answers}
        for name, answers in _answers(rows).items()
        for measure in MEASURES
    }
    filler = {text["id"]: (text["nll"] / text["tokens"], text["tokens"]) for text in _texts(rows)}
    return measures | ({"filler_loss": filler} if filler else {})


def metrics(rows: list[Row], lengths: Sequence[int], depths: Sequence[float]) -> dict[str, float]:
    """Return the metrics of each probe (overall and by length), the filler and the heatmap."""
    found: dict[str, float] = {}
    answers = _answers(rows)
    for name, own in answers.items():
        groups = {"": own} | {f"_{n}": [a for a in own if a["length"] == n] for n in lengths}
        for (ending, group), measure in product(groups.items(), MEASURES):
            found |= statistics.mean(f"{name}_{measure}{ending}", [a[measure] for a in group])
    nll, tokens = ([text[name] for text in _texts(rows)] for name in ("nll", "tokens"))
    found |= {f"filler_{name}": x for name, x in statistics.perplexity(nll, tokens).items()}
    return found | _map_metrics(answers[ALL_FACTS], lengths, depths)


def _cell_metric(length: int, depth: float) -> str:
    return f"{ALL_FACTS}_exact_{length}_depth_{depth}"


def _map_metrics(
    answers: list[Row], lengths: Sequence[int], depths: Sequence[float]
) -> dict[str, float]:
    """Return the share of exact answers by length, and by the nearest of `depths`."""
    cells: dict[str, list[float]] = {_cell_metric(n, d): [] for d, n in product(depths, lengths)}
    for answer in answers:
        nearest = min(depths, key=lambda depth: abs(depth - answer["depth"]))
        cells[_cell_metric(answer["length"], nearest)].append(answer["exact"])
    found: dict[str, float] = {}
    for name, exact in cells.items():
        if exact:
            found |= statistics.mean(name, exact)
    return found


def table(metrics: Mapping[str, float], rows: list[Row], lengths: Sequence[int]) -> Table:
    lines = []
    for (name, own), length in product(_answers(rows).items(), lengths):
        exact = [answer["exact"] for answer in own if answer["length"] == length]
        means = (with_error(metrics, f"{name}_{measure}_{length}") for measure in MEASURES)
        lines.append((name, length, f"{sum(exact):.0f} of {len(exact)}", *means))
    note = f"Perplexity of the text around the facts: {with_error(metrics, 'filler_perplexity')}"
    return Table("Planted facts", ("probe", "length", "right", *MEASURES), lines, note)


def draw(metrics: Mapping[str, float], lengths: Sequence[int], depths: Sequence[float]) -> Figure:
    """Draw exact recall by length and depth. A cell with no fact is blank."""
    return plots.heatmap(
        [[metrics.get(_cell_metric(n, depth), np.nan) for n in lengths] for depth in depths],
        "Planted facts recalled exactly",
        ("input length", lengths),
        ("depth", depths),
        "share of answers",
        limits=(0, 1),
    )
