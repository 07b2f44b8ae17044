"""The flags of `longbench`, `scrolls`, `recall` and `manyshot`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from eval.core.settings import LocalPath, TaskSettings
from tam.data.wordings import Probe as FactProbe
from tam.support.errors import TamError, check_whole

Probe = Literal["copy", "passkey", "facts", "phrase", "multikey", "multivalue", "multihop"]
FACT_PROBES: tuple[FactProbe, ...] = get_args(FactProbe)
ALL_FACTS = "facts"  # the name of those probes together
SPAN = 32  # tokens that the copy probe plants


@dataclass(kw_only=True)
class SuiteSettings(TaskSettings):
    """A suite of generation tasks.

    Args:
        tasks: Which tasks. None: all, or all that `data` or `predictions` holds.
        data: A local file, folder or zip archive in the published format. None: the hub.
        predictions: Score this folder's TASK.jsonl files (pred, answers), with no model.
        max_length: The token limit for prompt plus answer. None: what the model can read.
        max_new_tokens: The token limit for an answer. None: the protocol's length for each task.
        chat_template: Wrap prompts in the chat template. None: if the tokenizer has one.
        retrieval: Keep only BM25's best passages for the question, up to this many tokens. An
            example with no question is cut as usual.
        passage_words: For retrieval: the maximum number of words in a passage.
        batch_size: Prompts per batch.
        limit: The maximum number of examples from each task.
    """

    tasks: list[str] | None = None
    data: LocalPath | None = None
    predictions: LocalPath | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    chat_template: bool | None = None
    retrieval: int | None = None
    passage_words: int = 100
    batch_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("max_length", "max_new_tokens", "batch_size")
        self.check_counts("retrieval", "passage_words")
        for option, path in (("--data", self.data), ("--predictions", self.predictions)):
            if path is not None and not Path(path).exists():
                raise TamError(f"{option} {path} does not exist.")


@dataclass(kw_only=True)
class LongBenchSettings(SuiteSettings):
    """LongBench v1: 21 tasks in six categories, in English and Chinese. Scores are 0 to 100."""


@dataclass(kw_only=True)
class ScrollsSettings(SuiteSettings):
    """SCROLLS: 7 tasks over long texts, on the validation split. Scores are 0 to 100.

    Args:
        predictions: Score this folder's files, with no model: TASK.jsonl (pred, answers), or the
            official TASK.json from id to text, whose answers come from `data`.
        quality: Whether QuALITY's answer is generated, or is the likeliest of its four options.
    """

    quality: Literal["generate", "likelihood"] = "generate"


@dataclass(kw_only=True)
class RecallSettings(TaskSettings):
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
        distances: Plant this many tokens before the end instead. Each must fit each length.
        documents: Different texts per cell of the grid.
        questions: Questions per text for each many-fact probe. None: one for every 512 tokens.
        wordings: Which phrasings the facts use. Tune with validation, and report test.
        data: Filler text: a local file or folder. None: use `dataset`.
        dataset: Filler text: pydoc, wikitext, openwebtext or a hub id.
        split: Which split of the filler. None: test, or for pydoc its long training part.
        text_field: The field that holds a row's text.
        by_document: Each text is the start of a row that is long enough, instead of joined rows.
        max_length: The longest input to allow. None: what the model can read.
        limit: The maximum number of documents per cell.
    """

    probes: list[Probe] = field(default_factory=lambda: ["copy", "passkey"])
    lengths: list[int] | None = None
    depths: list[float] = field(default_factory=lambda: [0.1, 0.5, 0.9])
    distances: list[int] | None = None
    documents: int = 4
    questions: int | None = None
    wordings: Literal["validation", "test"] = "test"
    data: LocalPath | None = None
    dataset: str = "pydoc"
    split: Literal["train", "validation", "test"] | None = None
    text_field: str = "text"
    by_document: bool = False
    max_length: int | None = None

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
        if self.lengths and self.max_length and max(self.lengths) > self.max_length:
            raise TamError(f"--lengths {max(self.lengths)} is over --max_length {self.max_length}.")

    @property
    def quizzed(self) -> list[FactProbe]:
        """The chosen probes that plant many facts in one text."""
        return [probe for probe in FACT_PROBES if {probe, ALL_FACTS} & set(self.probes)]


@dataclass(kw_only=True)
class ManyShotSettings(TaskSettings):
    """Many-shot classification of questions into TREC's 50 types, from LongBench's records.

    The records' labelled questions are pooled and shuffled. Some are held out, and others fill one
    prefix that every held-out question follows. An answer is right if greedy decoding gives the
    label and ends the line.

    Args:
        data: LongBench's trec.jsonl, its data.zip, or a folder with either. None: the hub.
        lengths: Tokens of shots, question and answer. None: the trained length, and 4 times it if
            the model can read that.
        questions: How many questions to hold out.
        limit: The maximum number of held-out questions to score.
    """

    data: LocalPath | None = None
    lengths: list[int] | None = None
    questions: int = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("questions")
        for length in self.lengths or ():
            check_whole("--lengths", length)
