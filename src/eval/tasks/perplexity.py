"""Perplexity by a sliding window, as the published figures are computed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Result
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.output import plots
from eval.output.tables import metrics_table
from eval.scoring.documents import CHARACTERS_PER_TOKEN, long_documents
from eval.scoring.likelihood import token_logprobs
from eval.scoring.reading import by_length
from tam.data.corpus import ROW_SEPARATOR, Files, Hub, open_corpus
from tam.hosts.context import trained_length
from tam.models.lengths import check_positions, length_limit
from tam.support.errors import TamError

BINS = 16
MAX_STREAMED_ROWS = 1000


@dataclass(kw_only=True)
class Perplexity(Evaluator):
    """Perplexity on text. The text is tokenized once, and a window slides over it.

    Args:
        data: A local text, JSONL or Parquet file, or a folder of them. None: use `dataset`.
        dataset: wikitext, openwebtext, pydoc or a hub id.
        dataset_config: The hub data set's config.
        split: Which split of a data set or folder.
        text_field: The field that holds a row's text.
        max_rows: Read only so many rows. None: all, or 1,000 of a hub set other than WikiText.
        max_length: Tokens per window. None: the length that the model was trained on.
        stride: Tokens between windows. None: half a window, or a whole one with `by_position`.
        by_position: Also give and plot perplexity by position in the window.
        by_document: One window from the start of each row that fills one, instead of joined rows.
        bin_size: Positions per point of that plot. None: a sixteenth of the window.
        batch_size: Windows per batch. None: by the device.
        limit: Score only the first so many windows.
    """

    data: str | None = None
    dataset: str = "wikitext"
    dataset_config: str | None = None
    split: Literal["train", "validation", "test"] = "test"
    text_field: str = "text"
    max_rows: int | None = None
    max_length: int | None = None
    stride: int | None = None
    by_position: bool = False
    by_document: bool = False
    bin_size: int | None = None
    batch_size: int | None = None

    task = "perplexity"
    topic = "Quality"
    declared = {"perplexity": Metric("perplexity on text", "lower", logarithm="loss")}
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("max_rows", "stride", "bin_size", "batch_size")
        self.check_counts("max_length", minimum=2)

    @cached_property
    def rows(self) -> list[str]:
        rows: Iterable[str]
        if self.data is not None:
            rows = Files(Path(self.data).expanduser(), self.text_field).documents(self.split)
            cap = self.max_rows
        else:
            corpus = open_corpus(self.dataset, self.dataset_config, self.text_field, "--data")
            endless = isinstance(corpus, Hub) and not corpus.rows_are_lines
            rows = corpus.documents(self.split)
            cap = self.max_rows or (MAX_STREAMED_ROWS if endless else None)
        return list(islice(rows, cap))

    @cached_property
    def text(self) -> str:
        return ROW_SEPARATOR.join(self.rows)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None:
            check_positions(config, self._window(config)[0], "--max_length")
        if not self.text.strip():
            raise TamError(f"The {self.split} text of {self.data or self.dataset} is empty.")

    def _window(self, config: PreTrainedConfig) -> tuple[int, int]:
        length = self.max_length or trained_length(config)
        if length is None:
            raise TamError("This model declares no context length. Give --max_length.")
        if self.by_document and self.stride:
            raise TamError("--by_document reads one window of each row. Leave out --stride.")
        stride = self.stride or (length if self.by_position or self.by_document else length // 2)
        if stride > length:
            raise TamError(
                f"--stride {stride} would skip text. Use at most --max_length, {length}."
            )
        if self.by_position and stride != length:
            raise TamError("--by_position scores every position of a window. Leave out --stride.")
        return length, stride

    def _tokens(
        self, tokenizer: PreTrainedTokenizerBase, length: int, stride: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the windows slide over, and the bytes up to the end of each."""
        if self.by_document:  # end to end, so that each is one window
            found = long_documents(
                self.rows, lambda row: np.stack(_encode(tokenizer, row), 1), length, self.limit
            )
            ids, byte_ends = np.concatenate([tokens[:length] for tokens in found]).T
            return ids.astype(int), byte_ends
        text = self.text
        if self.limit is not None:  # do not tokenize what no window reaches
            text = text[: (self.limit * stride + length) * CHARACTERS_PER_TOKEN]
        return _encode(tokenizer, text)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        length, stride = self._window(model.config)
        length_limit(model, length)
        ids, byte_ends = self._tokens(tokenizer, length, stride)
        if len(ids) < 2:
            raise TamError(f"{self.data or self.dataset} is {len(ids)} token long; 2 are needed.")
        spans = windows(len(ids), length, stride)[: self.limit]
        examples = {str(b): {"ids": ids[b:e], "context": first - b} for b, first, e in spans}
        bin_size = (self.bin_size or max(1, length // BINS)) if self.by_position else None
        rows = journal.rows(
            examples,
            partial(score_windows, model, bin_size),
            by_length(model, self.batch_size, lambda window: len(window["ids"])),
            label="Windows",
        )

        nll, tokens = ([row[name] for row in rows] for name in ("nll", "tokens"))
        scored_bytes = sum(byte_ends[end - 1] - byte_ends[first - 1] for _, first, end in spans)
        metrics = statistics.perplexity(nll, tokens)
        metrics |= {
            "bits_per_byte": sum(nll) / math.log(2) / max(1, scored_bytes),
            "tokens": sum(tokens),
        }
        result = Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of(
                [self.rows if self.by_document else self.text, length, stride, self.limit]
            ),
            resolved={"max_length": length, "stride": stride, "bin_size": bin_size},
            details={"tokens_digest": digest_of(ids[: spans[-1][2]])},
            samples=rows,
        )
        if bin_size:
            _add_positions(result, bin_size)
        return result

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        sums = {"loss": {row["id"]: (row["nll"], row["tokens"]) for row in rows}}
        if "nll_by_bin" in rows[0]:
            sums["loss_first_bin"] = _in_bins(rows, slice(1))
            sums["loss_later_bins"] = _in_bins(rows, slice(1, None))
        return {
            measure: {window: (nll / tokens, tokens) for window, (nll, tokens) in units.items()}
            for measure, units in sums.items()
        }


def windows(n_tokens: int, length: int, stride: int) -> list[tuple[int, int, int]]:
    """(begin, first scored token, end) of each window. No token is scored twice.

    A window's own first token has no context, so disjoint windows leave it out, as the published
    figures do.
    """
    spans, done = [], 0
    for begin in range(0, n_tokens, stride):
        first, end = max(done, begin + 1), min(begin + length, n_tokens)
        if first < end:
            spans.append((begin, first, end))
        done = end
    return spans


def score_windows(
    model: PreTrainedModel, bin_size: int | None, batch: list[dict[str, Any]]
) -> list[Row]:
    rows = []
    for logprobs in token_logprobs(model, [w["ids"] for w in batch], [w["context"] for w in batch]):
        row: Row = {"nll": -float(logprobs.sum()), "tokens": len(logprobs)}
        if bin_size:  # the token at position 0 is not scored
            bins = np.arange(1, len(logprobs) + 1) // bin_size
            row["nll_by_bin"] = np.bincount(bins, -logprobs.numpy()).tolist()
            row["tokens_by_bin"] = np.bincount(bins).tolist()
        rows.append(row)
    return rows


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and the number of UTF-8 bytes in the text up to the end of each."""
    if not tokenizer.is_fast:  # no offsets: share the bytes out evenly
        ids = tokenizer(text, verbose=False)["input_ids"]
        return np.array(ids), np.linspace(0, len(text.encode()), len(ids) + 1)[1:]
    encoded = tokenizer(text, return_offsets_mapping=True, verbose=False)
    ends = np.maximum.accumulate([end for _, end in encoded["offset_mapping"]] or [0])
    raw = np.frombuffer(text.encode(), dtype=np.uint8)
    character_starts = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))
    return np.array(encoded["input_ids"]), character_starts[ends]


def _in_bins(rows: list[Row], bins: slice) -> dict[str, tuple[float, int]]:
    """The summed loss and the tokens of each window that reaches these bins."""
    sums = {r["id"]: (sum(r["nll_by_bin"][bins]), sum(r["tokens_by_bin"][bins])) for r in rows}
    return {window: (nll, tokens) for window, (nll, tokens) in sums.items() if tokens}


def _add_positions(result: Result, bin_size: int) -> None:
    points = []
    for index in range(max(len(row["nll_by_bin"]) for row in result.samples)):
        rows = [row for row in result.samples if any(row["tokens_by_bin"][index : index + 1])]
        if rows:
            nll, tokens = ([row[k][index] for row in rows] for k in ("nll_by_bin", "tokens_by_bin"))
            span = {"start": index * bin_size, "end": (index + 1) * bin_size, "windows": len(rows)}
            points.append(span | statistics.perplexity(nll, tokens))
    for point in points:
        for part in ("", "_stderr"):
            if f"perplexity{part}" in point:
                name = f"perplexity_{point['start']}_{point['end']}{part}"
                result.metrics[name] = point[f"perplexity{part}"]
    if later := _in_bins(result.samples, slice(1, None)):
        pooled = statistics.perplexity(*zip(*later.values(), strict=True))
        for part in ("", "_stderr"):
            if f"perplexity{part}" in pooled:
                result.metrics[f"perplexity_from_{bin_size}{part}"] = pooled[f"perplexity{part}"]
    result.details["by_position"] = points
    result.tables = [metrics_table("Perplexity, overall and by position", result.metrics)]
    result.figures["perplexity_by_position"] = partial(draw_positions, {"": points})


def draw_positions(points_by_model: dict[str, list[dict[str, Any]]]) -> Any:
    series = {}
    for name, points in points_by_model.items():
        loss = np.array([p["loss"] for p in points])
        margin = [statistics.half_width(p.get("loss_stderr", 0), p["windows"]) for p in points]
        middles = [(p["start"] + p["end"]) // 2 for p in points]
        series[name] = plots.Series(middles, *np.exp([loss, loss - margin, loss + margin]))
    title = "Perplexity by position, with 95% intervals"
    return plots.lines(series, title, "position in the window", "perplexity", log="y")
