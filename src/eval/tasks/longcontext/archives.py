"""Finding a task's records: in a local file, folder or zip archive, or in an archive on the hub."""

import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import fsspec
import huggingface_hub as hub

from eval.core.journal import Row
from tam.data.hub import hub_errors
from tam.support.errors import TamError
from tam.support.files import atomic, field, parse_jsonl, read_jsonl

Records = Iterator[tuple[str, Row]]  # (location for error messages, record)

WHOLE_DOWNLOAD_BYTES = 2**28  # of a larger archive, only the member that is needed is fetched
BLOCK_BYTES = 2**24


def find(root: Path, names: Sequence[str]) -> Path | None:
    """Return the shallowest file under `root` that ends in one of these relative paths."""
    matches = [path for name in names for path in root.rglob(name) if path.is_file()]
    return min(matches, key=lambda path: (len(path.parts), path), default=None)


def records(path: Path | None, repository: str, archive: str, member: str) -> Records:
    """Read the records at `path`, or with no path from an `archive` in a hub `repository`."""
    return _hub_records(repository, archive, member) if path is None else _records_in(path, member)


def _records_in(path: Path, member: str) -> Records:
    """Yield the records of a JSONL file, or of its `member` if the file is a zip archive."""
    if path.suffix.lower() != ".zip":
        yield from read_jsonl(path)
        return
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_member(archive, member, path)) as file:
            yield from parse_jsonl(file, f"{path}:{member}")
    except zipfile.BadZipFile as error:
        raise TamError(f"{path} is not a whole zip archive. Download it again.") from error


def _hub_records(repository: str, archive: str, member: str) -> Records:
    extracted = hub.cached_assets_path("tam", repository, archive) / member
    if extracted.is_file():
        return read_jsonl(extracted)
    with hub_errors(f"{repository}/{archive}"):
        cached = hub.try_to_load_from_cache(repository, archive, repo_type="dataset")
        if not isinstance(cached, str):
            url = hub.hf_hub_url(repository, archive, repo_type="dataset")
            remote = hub.get_hf_file_metadata(url)
            if (remote.size or 0) > WHOLE_DOWNLOAD_BYTES:
                _extract_remote(remote.location, member, extracted)
                return read_jsonl(extracted)
            cached = hub.hf_hub_download(repository, archive, repo_type="dataset")
    # The cache's file is a link with the archive's name.
    return _records_in(Path(cached), member)


def strings(record: Row, name: str, place: str) -> list[str]:
    values = field(record, name, list, place)
    if not values or not all(isinstance(value, str | int) for value in values):
        raise TamError(
            f"{place}: {name!r} must be a list of one or more strings, not {values!r:.60}."
        )
    return [str(value) for value in values]


def _extract_remote(url: str, member: str, target: Path) -> None:
    http = fsspec.filesystem("http", encoded=True, client_kwargs={"trust_env": True})
    with (
        http.open(url, block_size=BLOCK_BYTES) as remote,
        zipfile.ZipFile(remote) as archive,
        archive.open(_member(archive, member, url.partition("?")[0])) as source,
        atomic(target) as temporary,
        temporary.open("wb") as copy,
    ):
        shutil.copyfileobj(source, copy)


def _member(archive: zipfile.ZipFile, member: str, where: object) -> str:
    if member not in archive.namelist():
        raise TamError(f"{where} has no member {member}.")
    return member
