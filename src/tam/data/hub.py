"""The Hugging Face hub, with one clear message when it cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager

from tam.support.errors import TamError, first_line


@contextmanager
def hub_errors(what: str, option: str = "--data") -> Iterator[None]:
    try:
        yield
    except TamError:
        raise
    except Exception as error:  # the hub's clients raise from several unrelated hierarchies
        raise TamError(
            f"Cannot load {what} from the hub ({first_line(error)}). Check the name and your "
            f"connection, or pass a local copy with {option}."
        ) from error
