"""The data modules. Training data is one endless stream, so a run is counted in steps."""

import warnings
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from tam.data import chat, windows
from tam.data.corpus import ROW_SEPARATOR, Corpus, Files, Hub, open_corpus
from tam.data.synthetic import Kind, synthetic
from tam.data.windows import START, Cursor, Stream
from tam.support.errors import TamError, check_whole


class Batch(TypedDict, total=False):
    tokens: Tensor  # (B, seq_len + 1)
    learned: Tensor  # (B, seq_len): the targets that count. Absent if all do
    present: Tensor  # (B, seq_len): False in the padding at a row's end. Absent with `learned`
    real: Tensor  # validation: (B,), False for rows that only even out the ranks
    cursor: Cursor  # training: where the stream stands after this batch, on all ranks


def batch_of(rows: np.ndarray) -> Batch:
    if (rows >= 0).all():
        return {"tokens": torch.tensor(rows, dtype=torch.long)}
    tokens, learned, present = map(torch.from_numpy, windows.unmarked(rows))
    return {"tokens": tokens.long(), "learned": learned, "present": present}


class WindowData(LightningDataModule):
    """Deals a stream's windows to the ranks, and remembers how far training has consumed it."""

    held_out: np.ndarray

    def __init__(self, seq_len: int, batch_size: int, validation_windows: int) -> None:
        super().__init__()
        check_whole("data.seq_len", seq_len)
        check_whole("data.batch_size", batch_size)
        check_whole("data.validation_windows", validation_windows)
        self.seq_len, self.batch_size = seq_len, batch_size
        self.validation_windows = validation_windows
        self.cursor = START

    @property
    def identity(self) -> str:
        """What a cursor is a position in."""
        raise NotImplementedError

    def stream(self, cursor: Cursor) -> Stream:
        raise NotImplementedError

    def test_windows(self) -> np.ndarray:
        raise NotImplementedError

    def train_dataloader(self) -> "_TrainingBatches":
        return _TrainingBatches(self)

    def val_dataloader(self) -> "_ValidationBatches":
        return _ValidationBatches(self, self.held_out)

    def test_dataloader(self) -> "_ValidationBatches":
        return _ValidationBatches(self, self.test_windows())

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        # Called for a batch that is about to be used, never for one that is only prefetched.
        self.cursor = batch.get("cursor", self.cursor)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self.identity, "cursor": list(self.cursor)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["identity"] == self.identity:
            self.cursor = tuple(state_dict["cursor"])
        else:
            warnings.warn(
                f"The checkpoint was trained on other data ({state_dict['identity']}). "
                f"Reading {self.identity} from its start.",
                stacklevel=2,
            )

    @property
    def ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)


class _TrainingBatches:
    def __init__(self, data: WindowData) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Batch]:
        (rank, world), stream = self.data.ranks, self.data.stream(self.data.cursor)
        while True:
            rows, cursors = zip(*islice(stream, self.data.batch_size * world), strict=True)
            yield batch_of(np.stack(rows[rank::world])) | {"cursor": cursors[-1]}


class _ValidationBatches:
    """Every window once over all ranks, in equally many batches on each."""

    def __init__(self, data: WindowData, held_out: np.ndarray) -> None:
        self.windows, (rank, world) = held_out, data.ranks
        per_rank = -(-len(self.windows) // world)
        self.batches = (rank + world * torch.arange(per_rank)).split(data.batch_size)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for rows in self.batches:
            batch = batch_of(self.windows[rows.numpy() % len(self.windows)])
            yield batch | {"real": rows < len(self.windows)}


class TextData(WindowData):
    """Text, cut into windows. Training and validation never overlap.

    Rows with `messages` are conversations. Each gets a window of its own, through the tokenizer's
    chat template, and only the assistant's turns are learned.

    Args:
        source: pydoc, wikitext, openwebtext, a hub id, or a local file or folder (text, JSONL or
            Parquet).
        config: The hub data set's config.
        text_field: The field that holds a row's text.
        validation_source: Held-out text from elsewhere. None: the source's validation split, or
            else a part cut off from its training text.
        validation_fraction: The part cut off the end of local text with no validation split.
        validation_windows: At most this many windows are scored in a validation.
        seq_len: Tokens per window.
        batch_size: Windows per batch on each device.
        seed: Seed of the order of windows.
    """

    length_option = "--data.seq_len"

    def __init__(
        self,
        source: str,
        config: str | None = None,
        text_field: str = "text",
        validation_source: str | None = None,
        validation_fraction: float = 0.05,
        validation_windows: int = 64,
        seq_len: int = 128,
        batch_size: int = 4,
        seed: int = 0,
    ) -> None:
        super().__init__(seq_len, batch_size, validation_windows)
        check_whole("data.seed", seed, 0)
        if not 0 < validation_fraction < 1:
            raise TamError(
                f"data.validation_fraction must be in (0, 1), not {validation_fraction}."
            )
        self.source, self.fraction, self.seed = source, validation_fraction, seed
        self.corpus = open_corpus(source, config, text_field, "--data.source")
        self.validation_corpus: Corpus | None = None
        if validation_source is not None:
            if Path(validation_source).resolve() == Path(source).resolve():
                raise TamError("data.validation_source is the training source. Leave it unset.")
            self.validation_corpus = open_corpus(
                validation_source, None, text_field, "--data.validation_source"
            )
        if isinstance(self.corpus, Files) and isinstance(self.validation_corpus, Files):
            self.corpus.leave_out(self.validation_corpus.paths("validation"))
        self.training: np.ndarray | None = None  # stays None for a streamed corpus

    @property
    def identity(self) -> str:
        size = "streamed" if self.training is None else f"{len(self.training)} windows"
        return f"{Path(self.source).name}, {size} of {self.seq_len}, seed {self.seed}"

    def setup(self, stage: str) -> None:
        self.tokenizer = getattr(self.trainer and self.trainer.lightning_module, "tokenizer", None)
        if self.tokenizer is None:
            raise TamError("Text needs a tokenizer. Name one with --model.tokenizer.")
        corpus, other = self.corpus, self.validation_corpus
        self.chats = self._holds_chats(corpus)
        if other is not None or isinstance(corpus, Hub) or "validation" in corpus.splits:
            self.held_out = self._first_windows(other or corpus, "validation")
            if self.chats and not _is_streamed(corpus):
                self.training = self._chat_windows(corpus, "train")
            elif not _is_streamed(corpus):
                self.training = windows.cut(self._tokens(corpus, "train"), self.seq_len)
        elif self.chats:
            rows = self._chat_windows(corpus, "train")
            border = len(rows) - max(1, int(len(rows) * self.fraction))
            self.training, self.held_out = rows[:border], rows[border:][: self.validation_windows]
        else:
            tokens = self._tokens(corpus, "train")
            border = len(tokens) - max(int(len(tokens) * self.fraction), self.seq_len + 1)
            self.training = windows.cut(tokens[: max(0, border)], self.seq_len)
            self.held_out = windows.cut(tokens[border:], self.seq_len)[: self.validation_windows]
        for part, found in (("training", self.training), ("validation", self.held_out)):
            if found is not None and not len(found) and self.chats:
                raise TamError(
                    f"data.source {self.source} leaves no conversation for {part}. Give more, or "
                    f"raise {self.length_option} so that their replies fit."
                )
            if found is not None and not len(found):
                raise TamError(
                    f"data.source {self.source} is too short: its {part} part is shorter than one "
                    f"window of {self.seq_len} tokens. Give more text, or lower "
                    f"{self.length_option}."
                )

    def test_windows(self) -> np.ndarray:
        if "test" not in self.corpus.splits:
            warnings.warn(
                f"data.source {self.source} has no test split, so its validation text is scored.",
                stacklevel=2,
            )
            return self.held_out
        if not len(found := self._first_windows(self.corpus, "test")):
            raise TamError(f"The test split of {self.source} is shorter than one window.")
        return found

    def stream(self, cursor: Cursor) -> Stream:
        if self.training is not None:
            return windows.shuffled(self.training, self.seed, cursor)
        corpus = self.corpus
        assert isinstance(corpus, Hub)
        read = corpus.conversations if self.chats else corpus.documents
        return windows.streamed(
            lambda number: read("train", shuffle_seed=self.seed * 1000 + number),
            self.tokenizer,
            self.seq_len,
            cursor,
            chat.rows if self.chats else windows.packed,
        )

    def _holds_chats(self, corpus: Corpus) -> bool:
        module = self.trainer and self.trainer.lightning_module
        if not getattr(module, "learns_from_chats", False) or not corpus.holds_chats():
            return False
        if not getattr(self.tokenizer, "chat_template", None):
            raise TamError(
                "The data holds conversations, and the model's tokenizer has no chat template. "
                "Use a model that has one, or rows with a `text` field."
            )
        return True

    def _chat_windows(self, corpus: Any, split: str, limit: int | None = None) -> np.ndarray:
        stream = chat.rows(corpus.conversations(split), self.tokenizer, self.seq_len, START)
        return np.array([window for window, _ in islice(stream, limit)])

    def _tokens(self, corpus: Corpus, split: str) -> np.ndarray:
        return np.concatenate(
            [windows.encode(self.tokenizer, d) for d in _documents(corpus, split)]
        )

    def _first_windows(self, corpus: Corpus, split: str) -> np.ndarray:
        if self._holds_chats(corpus):
            return self._chat_windows(corpus, split, self.validation_windows)
        stream = windows.packed(_documents(corpus, split), self.tokenizer, self.seq_len, START)
        return np.array([window for window, _ in islice(stream, self.validation_windows)])


def _is_streamed(corpus: Corpus) -> bool:
    return isinstance(corpus, Hub) and not corpus.rows_are_lines


def _documents(corpus: Corpus, split: str) -> Iterator[str]:
    if isinstance(corpus, Hub) and corpus.rows_are_lines:
        return iter([ROW_SEPARATOR.join(corpus.documents(split))])
    return iter(corpus.documents(split))


class SyntheticData(WindowData):
    """Made-up sequences, never the same one twice.

    Args:
        kind: periodic (a random motif repeated), sinusoidal (quantised sums of sines), or facts and
            questions about them, multikey (one hop) or multihop (two).
        period: Tokens after which a periodic or sinusoidal sequence repeats.
        vocab_size: Number of different tokens.
        noise: Share of tokens replaced at random; for sinusoidal, the noise's standard deviation.
        validation_windows: Sequences scored in a validation.
        seq_len: Tokens per sequence.
        batch_size: Sequences per batch on each device.
        seed: Seed of the sequences.
    """

    def __init__(
        self,
        kind: Kind = "periodic",
        period: int = 16,
        vocab_size: int = 32,
        noise: float = 0.1,
        validation_windows: int = 128,
        seq_len: int = 64,
        batch_size: int = 32,
        seed: int = 0,
    ) -> None:
        super().__init__(seq_len, batch_size, validation_windows)
        self.signal = synthetic(kind, period, vocab_size, noise, seed)
        self.held_out = self._sequences("validation")

    @property
    def identity(self) -> str:
        return f"{self.signal}, length {self.seq_len}"

    def test_windows(self) -> np.ndarray:
        return self._sequences("test")

    def _sequences(self, split: str) -> np.ndarray:
        indices = range(self.validation_windows)
        return np.stack([self.signal.sequence(split, i, self.seq_len + 1) for i in indices])

    def stream(self, cursor: Cursor) -> Stream:
        for index in count(cursor[1]):
            yield self.signal.sequence("train", index, self.seq_len + 1), (0, index + 1, 0)
