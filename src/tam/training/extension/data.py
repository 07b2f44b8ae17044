"""The data module of long texts, each of which is used for several steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tam.data.questions import Article, read_own, read_squad
from tam.data.squad import Part
from tam.data.windows import Cursor, Stream
from tam.support.errors import TamError, check_whole
from tam.training.data import TextData

SQUAD_PARTS: dict[str, Part] = {"squad": "train", "squad_tuning": "tuning"}
REPEAT = 13  # tokens in a row that two texts must share for one to repeat the other
MOST_PARTS = 1000  # the most source texts that are joined to fill one training text


class LongTextData(TextData):
    """Long texts for `ContextExtension`, and optionally questions with known answers.

    Args:
        source: wikitext, openwebtext, a hub id, or a local file or folder. Long documents are best.
        config: The hub data set's config.
        text_field: The field that holds a row's text.
        validation_source: Held-out text from elsewhere. None: the source's validation split, or
            else a part cut off from its training text.
        validation_fraction: The part cut off the end of local text with no validation split.
        validation_texts: At most this many texts are scored in a validation.
        steps_per_text: Batches that share one text. Its prefill costs about as much as ten of them.
        seed: Seed of the order of texts.
        questions: squad for its training set, squad_tuning for the 16 articles that our figures
            are trained on, or a file in SQuAD's JSON. With `questions_text`: a CSV or JSON Lines
            file of question and answer. The last fifth of their text is held out. None: text alone.
        questions_text: Your own text, which holds those answers.
        few_shot: Write some of the questions into the text as worked examples, and ask others
            straight after their passage, so that earlier examples do not mislead the model.
    """

    length_option = "--model.length"
    opens_windows = False  # the module adds BOS itself, when it plants facts

    def __init__(
        self,
        source: str,
        config: str | None = None,
        text_field: str = "text",
        validation_source: str | None = None,
        validation_fraction: float = 0.05,
        validation_texts: int = 1,
        steps_per_text: int = 24,
        seed: int = 0,
        questions: str | None = None,
        questions_text: str | None = None,
        few_shot: bool = False,
    ) -> None:
        check_whole("data.validation_texts", validation_texts)
        check_whole("data.steps_per_text", steps_per_text)
        super().__init__(
            source, config, text_field, validation_source, validation_fraction, validation_texts,
            batch_size=1, seed=seed,
        )  # fmt: skip
        self.steps_per_text = steps_per_text
        self.questions, self.questions_text = questions, questions_text
        self.few_shot = few_shot
        self.articles: list[Article] = []
        self.kept_out = np.empty(0, np.uint64)  # hashes of what no training filler may hold
        if questions is None and questions_text is not None:
            raise TamError("data.questions_text needs its questions: give data.questions.")
        if questions is not None and questions_text is not None:
            self.articles = [Article("", [read_own(questions_text, questions)])]
        elif questions is not None:
            self.articles = read_squad(
                None if questions in SQUAD_PARTS else questions, SQUAD_PARTS.get(questions, "train")
            )

    @property
    def identity(self) -> str:
        count = sum(len(article.questions) for article in self.articles)
        return super().identity + f", with {count} questions" * bool(count)

    def keep_apart(self, training: Sequence[int], held_out: Sequence[int]) -> None:
        """Stop leaks between the two splits of the questions' text, which the source may repeat."""
        trained = _hashes(np.array(training))
        self.kept_out = np.setdiff1d(_hashes(np.array(held_out)), trained)
        is_new = [np.isin(_hashes(text), trained).mean() < 0.5 for text in self.held_out]
        if not any(is_new):
            raise TamError(
                "The held-out text repeats the part of data.questions that is trained on. Give "
                "other text as data.validation_source."
            )
        self.held_out = self.held_out[is_new]

    def _fillers(self, cursor: Cursor) -> Stream:
        """Yield texts with any overlap with the held-out questions' text cut out, and refilled."""
        parts: list[np.ndarray] = []
        for text, following in super().stream(cursor):
            repeats = np.convolve(np.isin(_hashes(text), self.kept_out), np.ones(REPEAT)) > 0
            parts.append(text[~repeats[: len(text)]])
            if sum(map(len, parts)) >= len(text):
                yield np.concatenate(parts)[: len(text)], following
                parts = []
            elif len(parts) > MOST_PARTS:
                raise TamError(f"data.source {self.source} is all held out. Give other text.")

    def setup(self, stage: str) -> None:
        length = getattr(self.trainer and self.trainer.lightning_module, "text_length", None)
        if length is None:
            raise TamError("LongTextData is for ContextExtension. Use tam.training.TextData.")
        self.seq_len = length
        super().setup(stage)

    def stream(self, cursor: Any) -> Stream:
        """Yield each text repeatedly. A cursor is a text's position plus its repeats so far."""
        place, dealt = cursor[:3], sum(cursor[3:])
        for text, following in self._fillers(place):
            for count in range(dealt, self.steps_per_text * self.ranks[1]):
                yield text, (*place, count + 1)
            place, dealt = following, 0


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """Return a hash of every `REPEAT` consecutive tokens."""
    if len(tokens) < REPEAT:
        tokens = np.pad(tokens, (0, REPEAT - len(tokens)))
    factors = np.random.default_rng(0).integers(2**64, size=REPEAT, dtype=np.uint64)
    return np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), REPEAT) @ factors
