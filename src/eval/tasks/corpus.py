"""Reading the text that a task's `--data` or `--dataset` names."""

from itertools import islice
from pathlib import Path

from tam.data.corpus import Files, Hub, open_corpus

MAX_STREAMED_ROWS = 1000


def read_corpus(
    data: str | None,
    dataset: str,
    split: str,
    text_field: str,
    dataset_config: str | None = None,
    max_rows: int | None = None,
) -> list[str]:
    """The rows of the local `data`, or else of `dataset`."""
    if data is not None:
        return Files(Path(data), text_field).documents(split, max_rows)
    corpus = open_corpus(dataset, dataset_config, text_field, "--data")
    if max_rows is None and isinstance(corpus, Hub) and not corpus.rows_are_lines:
        max_rows = MAX_STREAMED_ROWS
    return list(islice(corpus.documents(split), max_rows))
