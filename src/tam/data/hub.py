"""Find local copies of Hugging Face data sets, and turn hub failures into one clear message."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tam.support.errors import TamError, first_line

COPIES = "TAM_DATA"  # the variable that names a folder of data sets
FOLDERS = {
    "cais/mmlu": "mmlu",
    "iamshnoo/WEATHub": "weathub",
    "Salesforce/wikitext": "wikitext-2",
    "Skylion007/openwebtext": "openwebtext",
    "zai-org/LongBench": "longbench",
    "tau/scrolls": "scrolls",
    "rajpurkar/squad": "squad",
}


def local_copy(repository: str) -> str | None:
    """Return the folder under $TAM_DATA that holds a copy of this data set, if there is one."""
    if not (root := os.environ.get(COPIES)):
        return None
    if not (path := Path(root).expanduser()).is_dir():
        raise TamError(f"{COPIES} is {root}, which is no folder.")
    name = FOLDERS.get(repository)
    copies = (own for own in sorted(path.glob("*/")) if own.name.casefold() == name)
    return next(map(str, copies), None)


@contextmanager
def hub_errors(what: str, option: str = "--data") -> Iterator[None]:
    try:
        yield
    except TamError:
        raise
    except Exception as error:  # the hub's clients raise from several unrelated hierarchies
        folder = next((name for known, name in FOLDERS.items() if what.startswith(known)), None)
        other = f", or set {COPIES} to a folder that holds it as {folder}/" if folder else ""
        raise TamError(
            f"Cannot load {what} from the hub ({first_line(error)}). Check the name and your "
            f"connection, or pass a local copy with {option}{other}."
        ) from error
