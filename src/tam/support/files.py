"""Reading text as people really save it, and writing files that a crash cannot leave half done."""

import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tam.support.errors import TamError

MAX_TEXT_BYTES = 2**30

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it


def existing_file(path: str | Path, limit: int | None = MAX_TEXT_BYTES) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise TamError(
            f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}."
        )
    if limit is not None and path.stat().st_size > limit:
        raise TamError(f"{path} is over the limit of {limit >> 30} GiB. Use a part of it.")
    return path


def read_text(path: str | Path) -> str:
    path = existing_file(path)
    return decode(path.read_bytes(), str(path))


def decode(data: bytes, name: str) -> str:
    """UTF-8, -16 or -32 as a string, with no byte-order mark and with "\\n" for every line end."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TamError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not {encoding.upper()}, and "
            "the file does not say which encoding it has. Save it as UTF-8."
        ) from None
    if text.count("\0") * 8 > len(text):
        raise TamError(f"{name} is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TamError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def read_jsonl(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after its place ("FILE, line N") for use in messages."""
    with existing_file(path, limit=None).open("rb") as file:
        yield from parse_jsonl(file, str(path))


def _lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Like `decode`, but a line at a time."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    try:
        yield from io.TextIOWrapper(file, encoding)
    except UnicodeDecodeError:
        raise TamError(f"{name} is not valid {encoding.upper()}. Save it as UTF-8.") from None


def parse_jsonl(file: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(_lines(file, name), start=1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        place = f"{name}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise TamError(
                f"{place}: not valid JSON ({error.msg}). Write one JSON object per line."
            ) from None
        if not isinstance(record, dict):
            raise TamError(f"{place}: {line[:40]!r} is not a JSON object.")
        yield place, record


def field(record: dict[str, Any], name: str, kind: type, place: str) -> Any:
    """A record's field, which must be there and be of this kind."""
    if name not in record:
        raise TamError(f"{place}: no field {name!r}. It has: {', '.join(record) or 'nothing'}.")
    if not isinstance(record[name], kind):
        raise TamError(f"{place}: {name!r} must be a {kind.__name__}, not {record[name]!r:.60}.")
    if kind is str and (half := _SURROGATE.search(record[name])):
        raise TamError(f"{place}: {name!r} holds half a character, {half[0]!a}. Remove it.")
    return record[name]


def check_format(what: str | Path, version: object, newest: int) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise TamError(
            f"{what} has format version {version!r}, and this release reads up to {newest}. "
            "Upgrade toroidal-attention."
        )


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path to write, which replaces `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def set_aside(paths: Iterable[Path], folder: Path) -> Path | None:
    """Move those of `paths` that exist to a new `folder/earlier/N`, and return that."""
    paths = [path for path in paths if path.exists()]
    if not paths:
        return None
    taken = [int(old.name) for old in folder.glob("earlier/*") if old.name.isdecimal()]
    target = folder / "earlier" / str(max(taken, default=0) + 1)
    target.mkdir(parents=True)
    for path in paths:
        path.rename(target / path.name)
    return target
