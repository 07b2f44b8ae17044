"""Fetching a suite's records from the hub."""

import http.server
import threading
import zipfile

import huggingface_hub
import pytest

import tam
from eval import evaluator
from eval.tasks.longcontext import archives, longbench


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine that serves `hub.files`, and counts the bytes that it sends."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = server.files.get(self.path.rpartition("/")[2])
            if data is None:
                return self.send_error(404)
            first, _, last = (
                self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            )
            part = data[int(first) : int(last or len(data)) + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            headers = {
                "Content-Length": len(part),
                "ETag": f'"{len(data)}"',
                "X-Repo-Commit": "a" * 40,
            }
            for name, value in (headers | {"Accept-Ranges": "bytes"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                server.sent += self.wfile.write(part)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.sent, url = {}, 0, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        archives.hub, "cached_assets_path", lambda *parts: tmp_path.joinpath("assets", *parts)
    )
    monkeypatch.setattr(longbench, "cached_assets_path", archives.hub.cached_assets_path)
    monkeypatch.setattr(longbench, "CONFIG_URL", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path.read_bytes()


def test_longbench_comes_from_the_hub_once(hub, bench, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in bench.glob("*.json")}
    hub.files["data.zip"] = zipped(
        tmp_path / "a.zip", {"data/qasper.jsonl": (bench / "qasper.jsonl").read_bytes()}
    )
    want = evaluator("longbench", tasks="qasper", data=bench).examples
    assert evaluator("longbench", tasks="qasper").examples == want
    hub.files.clear()
    assert evaluator("longbench", tasks="qasper").examples == want


def test_only_the_needed_member_of_a_large_archive_is_fetched(hub, scroll, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "WHOLE_DOWNLOAD_BYTES", 2**20)
    monkeypatch.setattr(archives, "BLOCK_BYTES", 2**16)
    member = "narrative_qa/validation.jsonl"
    members = {member: (scroll / member).read_bytes(), "narrative_qa/train.jsonl": bytes(2**23)}
    hub.files["narrative_qa.zip"] = zipped(tmp_path / "a.zip", members)
    assert (
        evaluator("scrolls", tasks="narrative_qa").examples
        == evaluator("scrolls", tasks="narrative_qa", data=scroll).examples
    )
    assert 0 < hub.sent < 2**20
    with pytest.raises(tam.TamError, match="local copy with --data"):
        evaluator("scrolls", tasks="qasper").prepare(None)
