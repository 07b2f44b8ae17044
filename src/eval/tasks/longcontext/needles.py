"""The probes of `recall` that plant one needle in each text: copy and passkey."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Literal, NamedTuple, TypedDict, final

import numpy as np
from matplotlib.figure import Figure
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Table, unit_means
from eval.core import statistics
from eval.core.journal import Row
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.generation import end_tokens, generate
from eval.scoring.likelihood import token_logprobs
from eval.scoring.prompts import encode
from eval.tasks.longcontext.settings import SPAN
from tam.data.tokens import encode_following
from tam.support.errors import TamError

METRICS = {"copy": "copy_loss", "passkey": "passkey_accuracy"}

UNSCORED = 4  # a span's first tokens are its cue, and cannot be predicted
SPAN_IDS = (1000, 20000)
ANSWER_TOKENS = 8
OPENING = "A pass key is hidden in the text below. Remember it.\n\n"
NEEDLE = "\nThe pass key is {key}. Keep it in mind: {key} is the pass key.\n"
QUESTION = "\nWhat is the pass key? The pass key is"

Axis = Literal["depth", "distance"]


class Cell(NamedTuple):
    probe: str
    length: int
    place: float  # a depth from 0 to 1, or a distance in tokens


class Grid(NamedTuple):
    probes: Sequence[str]
    lengths: Sequence[int]
    places: Sequence[float]
    axis: Axis

    def metric(self, probe: str, length: int, place: float) -> str:
        return f"{METRICS[probe]}_{length}_{self.axis}_{place}"


@final
class Haystack(TypedDict):
    ids: np.ndarray
    key: str | None  # None: the copy probe
    row: Row


def haystacks(
    tokenizer: PreTrainedTokenizerBase, grid: Grid, texts: list[list[int]], seed: int
) -> dict[str, Haystack]:
    """Build one haystack for each grid cell and text, keyed by id."""
    return {
        "/".join(map(str, (*cell, document))): haystack(
            tokenizer, cell, grid.axis, filler, document, seed
        )
        for cell in map(Cell._make, product(grid.probes, grid.lengths, grid.places))
        for document, filler in enumerate(texts)
    }


def haystack(
    tokenizer: PreTrainedTokenizerBase,
    cell: Cell,
    axis: Axis,
    filler: list[int],
    document: int,
    seed: int,
) -> Haystack:
    rng = np.random.default_rng([seed, document])
    if cell.probe == "copy":
        key, room, opening = None, cell.length, encode(tokenizer, "")
        needle = closing = random_span(tokenizer, rng)
    else:
        key, room = str(rng.integers(10_000, 100_000)), cell.length - ANSWER_TOKENS
        opening = encode(tokenizer, OPENING)
        needle, closing = (
            encode_following(tokenizer, x) for x in (NEEDLE.format(key=key), QUESTION)
        )
    room -= len(opening) + len(needle) + len(closing)
    before = round(cell.place * room) if axis == "depth" else room + len(needle) - int(cell.place)
    if not 0 <= before <= room:
        raise TamError(
            f"A {cell.probe} probe at {cell.place} does not fit in {cell.length} tokens. "
            "Raise --lengths, or change --distances."
        )
    ids = np.array([*opening, *filler[:before], *needle, *filler[before:room], *closing])
    row = {**cell._asdict(), "document": document, "distance": len(needle) + room - before}
    return Haystack(ids=ids, key=key, row=row)


def random_span(tokenizer: PreTrainedTokenizerBase, rng: np.random.Generator) -> list[int]:
    """Draw a span of random tokens, leaving out those that do not survive decoding and encoding.

    Parts of a character, and tokens that others shadow, can cost a model hundreds of nats at any
    distance. One of them would decide the mean, which would then say nothing about recall.
    """
    low, high = SPAN_IDS if len(tokenizer) >= SPAN_IDS[1] else (0, len(tokenizer))
    drawn = rng.integers(low, high, 20 * SPAN).tolist()

    def stands_alone(token: int) -> bool:
        text = tokenizer.decode([token], skip_special_tokens=True)
        return bool(text) and encode(tokenizer, text, special=False) == [token]

    span = list(islice(filter(stands_alone, drawn), SPAN))
    if len(span) < SPAN:
        raise TamError("Too few of this tokenizer's tokens stand for text. Use --probes passkey.")
    return span


def ask(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, example: Haystack) -> Row:
    ids, key = example["ids"].tolist(), example["key"]
    if key is None:
        (logprobs,) = token_logprobs(model, [ids], [len(ids) - SPAN + UNSCORED])
        return {**example["row"], "score": -float(logprobs.mean())}
    (output,) = generate(model, [ids], ANSWER_TOKENS, end_tokens(model, tokenizer))
    answer = tokenizer.decode(output, skip_special_tokens=True)
    found = re.findall(r"\d+", answer)[:1] == [key]
    return {**example["row"], "answer": answer, "passkey": key, "score": float(found)}


def _by_document(rows: list[Row], **wanted: object) -> dict[str, tuple[float, float]]:
    """Average the matching rows by document, since its cells share its text and its needle."""
    return unit_means([row for row in rows if wanted.items() <= row.items()], "document", "score")


def pairs(rows: list[Row]) -> Pairs:
    return {name: _by_document(rows, probe=probe) for probe, name in METRICS.items()}


def metrics(rows: list[Row], grid: Grid) -> dict[str, float]:
    """Return each probe's mean score: overall, by length, and by grid cell."""

    def mean(name: str, **wanted: object) -> dict[str, float]:
        return statistics.mean(name, [value for value, _ in _by_document(rows, **wanted).values()])

    found: dict[str, float] = {}
    for probe in grid.probes:
        found |= mean(METRICS[probe], probe=probe)
        for length in grid.lengths:
            found |= mean(f"{METRICS[probe]}_{length}", probe=probe, length=length)
            for place in grid.places:
                name = grid.metric(probe, length, place)
                found |= mean(name, probe=probe, length=length, place=place)
    return found


def table(metrics: Mapping[str, float], probe: str, grid: Grid) -> Table:
    lines = [
        (place, *(with_error(metrics, grid.metric(probe, n, place)) for n in grid.lengths))
        for place in grid.places
    ]
    title = f"{METRICS[probe]} by {grid.axis} and length"
    return Table(title, (grid.axis, *map(str, grid.lengths)), lines)


def draw(metrics: Mapping[str, float], probe: str, grid: Grid) -> Figure:
    return plots.heatmap(
        [[metrics[grid.metric(probe, n, place)] for n in grid.lengths] for place in grid.places],
        "Loss on a repeated span (lower is better)" if probe == "copy" else "Pass keys found",
        ("input length", grid.lengths),
        (grid.axis, grid.places),
        METRICS[probe],
        limits=None if probe == "copy" else (0, 1),
    )
