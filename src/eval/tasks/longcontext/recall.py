"""Can a model use something that it read far back? Probes over lengths and depths."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice, product
from typing import Any, Literal, NamedTuple

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Result, Table, unit_means
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.documents import long_documents
from eval.scoring.generation import end_tokens, generate
from eval.scoring.likelihood import token_logprobs
from eval.scoring.prompts import encode
from eval.tasks.longcontext import quiz
from eval.tasks.perplexity import Perplexity
from tam.data.facts import plant
from tam.hosts.context import trained_length
from tam.models.lengths import check_positions, length_limit
from tam.support.errors import TamError, check_whole

Probe = Literal["copy", "passkey", "facts", "phrase", "multikey", "multivalue", "multihop"]
METRICS = {"copy": "copy_loss", "passkey": "passkey_accuracy"}

SPAN, UNSCORED = 32, 4  # a span's first tokens are its cue, and cannot be predicted
SPAN_IDS = (1000, 20000)
ANSWER_TOKENS = 8
OPENING = "A pass key is hidden in the text below. Remember it.\n\n"
NEEDLE = "\nThe pass key is {key}. Keep it in mind: {key} is the pass key.\n"
QUESTION = "\nWhat is the pass key? The pass key is"


class Cell(NamedTuple):
    probe: str
    length: int
    place: float  # a depth from 0 to 1, or a distance in tokens


@dataclass(kw_only=True)
class Recall(Evaluator):
    """Recall of something planted in a long text.

    copy plants 32 random tokens, repeats them at the end, and takes the loss on the last 28. Small
    models can do this. passkey plants a five-digit number and asks for it.

    The other probes plant many facts in one text, and ask for each against one cache. phrase
    completes a run of random words. multikey asks for one key's number among many, multivalue for
    the second of a key's two numbers, and multihop for a number that is two facts away.

    Args:
        probes: copy, passkey, phrase, multikey, multivalue, multihop, or facts for the last four.
        lengths: Tokens per input. None: half and all of the trained length, and 2 and 4 times it
            if the model can read that.
        depths: Where to plant: 0 is the start, 1 is just before the end. Many facts are spread
            evenly, and mapped by the nearest of these.
        distances: Plant so many tokens before the end instead. Each must fit each length.
        documents: Different texts per cell of the grid.
        questions: Per text, of each probe with many facts. None: one for every 512 tokens.
        wordings: Of the many facts. Choose settings with validation, and report test.
        data: Filler text: a local file or folder. None: use `dataset`.
        dataset: Filler text: pydoc, wikitext, openwebtext or a hub id.
        split: Which split of the filler. None: test, or for pydoc its long training part.
        text_field: The field that holds a row's text.
        by_document: Each text is the start of a row that is long enough, instead of joined rows.
        max_length: The longest input to allow. None: what the model can read.
        limit: At most so many documents per cell.
    """

    probes: list[Probe] = field(default_factory=lambda: ["copy", "passkey"])
    lengths: list[int] | None = None
    depths: list[float] = field(default_factory=lambda: [0.1, 0.5, 0.9])
    distances: list[int] | None = None
    documents: int = 4
    questions: int | None = None
    wordings: Literal["validation", "test"] = "test"
    data: str | None = None
    dataset: str = "pydoc"
    split: Literal["train", "validation", "test"] | None = None
    text_field: str = "text"
    by_document: bool = False
    max_length: int | None = None

    task = "recall"
    topic = "Long context"
    declared = {
        "copy_loss": Metric("loss on a span repeated from far back", "lower"),
        "passkey_accuracy": Metric("share of pass keys found", "higher"),
        "facts_exact": Metric("share of planted facts recalled", "higher"),
        "facts_loss": Metric("loss on planted facts", "lower"),
    }
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("documents", "questions", "max_length")
        for length in self.lengths or ():
            check_whole("--lengths", length, 2 * SPAN)
        for distance in self.distances or ():
            check_whole("--distances", distance, SPAN)
        if not self.probes or not self.depths or not all(0 <= d <= 1 for d in self.depths):
            raise TamError(f"Give some --probes, and --depths from 0 to 1, not {self.depths}.")
        if self.distances and self.quizzed:
            raise TamError("--distances is for copy and passkey. Other probes fill the whole text.")

    @property
    def quizzed(self) -> list[Any]:
        """The chosen probes with many facts."""
        return [probe for probe in quiz.PROBES if {probe, quiz.POOLED} & set(self.probes)]

    @cached_property
    def corpus(self) -> Perplexity:
        split = self.split or ("train" if self.data is None and self.dataset == "pydoc" else "test")
        return Perplexity(
            data=self.data, dataset=self.dataset, split=split, text_field=self.text_field
        )

    @property
    def filler(self) -> str:
        return self.corpus.text

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None and self.lengths:
            check_positions(config, max(self.lengths), "--lengths")
        _ = self.filler

    def _lengths(self, model: PreTrainedModel) -> list[int]:
        if self.lengths:
            if max(self.lengths) > (self.max_length or max(self.lengths)):
                raise TamError(
                    f"--lengths {max(self.lengths)} is over --max_length {self.max_length}."
                )
            length_limit(model, max(self.lengths), "--lengths")
            return self.lengths
        limit, trained = length_limit(model, self.max_length), trained_length(model.config) or 2048
        wanted = (trained // 2, trained, 2 * trained, 4 * trained)
        return sorted({min(length, limit or length) for length in wanted})

    def _texts(self, tokenizer: PreTrainedTokenizerBase, longest: int) -> list[list[int]]:
        count = min(self.documents, self.limit or self.documents)
        if self.by_document:
            plain = partial(encode, tokenizer, special=False)
            return long_documents(self.corpus.rows, plain, longest, count)
        text = encode(tokenizer, self.filler, special=False)
        if len(text) < longest + count:
            raise TamError(
                f"The filler has {len(text)} tokens, too few for {longest}. Give more --data."
            )
        starts = np.arange(count) * min(longest, (len(text) - longest) // max(1, count - 1))
        return [text[start:][:longest] for start in starts]

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        lengths, places = self._lengths(model), self.distances or self.depths
        texts = self._texts(tokenizer, max(lengths))
        singles = [probe for probe in dict.fromkeys(self.probes) if probe in METRICS]
        cells = [Cell(*values) for values in product(singles, lengths, places)]
        examples = {
            "/".join(map(str, (*cell, index))): self._example(
                cell, index, text[: cell.length], tokenizer
            )
            for cell in cells
            for index, text in enumerate(texts)
        }
        quizzes = {
            f"{quiz.POOLED}/{length}/{index}": self._quiz(length, index, text, tokenizer)
            for length in (lengths if self.quizzed else ())
            for index, text in enumerate(texts)
        }
        rows = journal.rows(
            examples | quizzes, lambda batch: [_probe(model, tokenizer, *batch)], label="Recall"
        )

        result = Result(
            metrics={},
            n=len(rows),
            data=digest_of([self.filler, self.seed, *examples, *quizzes, *self._variant()]),
            resolved={"lengths": lengths, "documents": len(texts)},
            samples=rows,
            tables=[],
        )
        for probe in singles:
            self._add_probe(result, probe, lengths, places)
        if quizzes:
            result.details["tokens_digest"] = digest_of([q["tokens"] for q in quizzes.values()])
            quiz.add_scores(result, rows[len(examples) :], lengths)
            quiz.add_map(result, rows[len(examples) :], lengths, self.depths)
        return result

    def _variant(self) -> list[Any]:
        """What else tells two runs' examples apart. Nothing, for the examples of format 1."""
        asked = [self.quizzed, self.questions, self.wordings] if self.quizzed else []
        return [*asked, self.corpus.rows] if self.by_document else asked

    def _quiz(
        self, length: int, document: int, filler: list[int], tokenizer: PreTrainedTokenizerBase
    ) -> Row:
        count = self.questions or max(1, length // quiz.TOKENS_PER_QUESTION)
        counts, seed = dict.fromkeys(self.quizzed, count), (self.seed, document, length)
        text = [*encode(tokenizer, ""), *filler]
        planted = plant(tokenizer, text, length, counts, self.wordings, seed)
        return quiz.example(planted, length, document)

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        return {"copy_loss": float(np.log(len(range(*SPAN_IDS))))}

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        singles = {
            name: unit_means([row for row in rows if row["probe"] == probe], "document", "score")
            for probe, name in METRICS.items()
        }
        return {**singles, **quiz.pairs([row for row in rows if row["probe"] == quiz.POOLED])}

    def _example(
        self, cell: Cell, document: int, filler: list[int], tokenizer: PreTrainedTokenizerBase
    ) -> Row:
        rng, opening = np.random.default_rng([self.seed, document]), encode(tokenizer, "")
        if cell.probe == "copy":
            needle = closing = random_span(tokenizer, rng)
            key, room = None, cell.length
        else:
            key, room = str(rng.integers(10_000, 100_000)), cell.length - ANSWER_TOKENS
            opening = encode(tokenizer, OPENING)
            needle, closing = (
                encode(tokenizer, x, False) for x in (NEEDLE.format(key=key), QUESTION)
            )
        room -= len(opening) + len(needle) + len(closing)
        before = (
            room + len(needle) - int(cell.place) if self.distances else round(cell.place * room)
        )
        if not 0 <= before <= room:
            raise TamError(
                f"A {cell.probe} probe at {cell.place} does not fit in {cell.length} tokens. "
                "Raise --lengths, or change --distances."
            )
        return {
            "ids": np.array([*opening, *filler[:before], *needle, *filler[before:room], *closing]),
            "key": key,
            "row": {
                **cell._asdict(),
                "document": document,
                "distance": len(needle) + room - before,
            },
        }

    def _add_probe(self, result: Result, probe: str, lengths: list[int], places: Any) -> None:
        name, axis = METRICS[probe], "distance" if self.distances else "depth"

        def mean(label: str, **wanted: Any) -> dict[str, float]:
            """Over documents, since the cells of one document share its text and its needle."""
            rows = [r for r in result.samples if (wanted | {"probe": probe}).items() <= r.items()]
            return statistics.mean(
                label, [m for m, _ in unit_means(rows, "document", "score").values()]
            )

        metrics = result.metrics
        metrics |= mean(name)
        labels = [[f"{name}_{length}_{axis}_{place}" for length in lengths] for place in places]
        for column, length in enumerate(lengths):
            metrics |= mean(f"{name}_{length}", length=length)
            for row, place in zip(labels, places, strict=True):
                metrics |= mean(row[column], length=length, place=place)
        lines = [
            (p, *(with_error(metrics, x) for x in row))
            for p, row in zip(places, labels, strict=True)
        ]
        table = Table(f"{name} by {axis} and length", (axis, *map(str, lengths)), lines)
        result.tables = [*(result.tables or []), table]
        result.figures[f"recall_{probe}"] = partial(
            plots.heatmap,
            [[metrics[label] for label in row] for row in labels],
            "Loss on a repeated span (lower is better)" if probe == "copy" else "Pass keys found",
            ("input length", lengths),
            (axis, places),
            name,
            limits=None if probe == "copy" else (0, 1),
        )


def random_span(tokenizer: PreTrainedTokenizerBase, rng: np.random.Generator) -> list[int]:
    """Random tokens, leaving out those that no text encodes to by itself.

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


def _probe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, example: Row) -> Row:
    if "questions" in example:
        return quiz.ask(model, tokenizer, example)
    ids = example["ids"]
    if example["key"] is None:
        (logprobs,) = token_logprobs(model, [ids], [len(ids) - SPAN + UNSCORED])
        return {**example["row"], "score": -float(logprobs.mean())}
    (output,) = generate(model, [ids], ANSWER_TOKENS, end_tokens(model, tokenizer))
    answer = tokenizer.decode(output, skip_special_tokens=True)
    found = re.findall(r"\d+", answer)[:1] == [example["key"]]
    return {**example["row"], "answer": answer, "passkey": example["key"], "score": float(found)}
