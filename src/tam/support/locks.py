"""Allows one writer per folder. The system frees a lock even if its process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tam.support.errors import TamError


@contextmanager
def locked(path: Path, busy: str, option: str = "--out") -> Iterator[None]:
    """Hold the lock file `path`, or raise with the message `busy` if another process holds it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise TamError(f"{busy} Wait for it, or choose another {option}.") from None
    except OSError as error:
        raise TamError(f"Cannot write to {option} {path.parent} ({error.strerror}).") from error
    with lock:
        yield
