"""LongBench and SCROLLS."""

import http.server
import json
import threading
import zipfile
from functools import partial

import huggingface_hub
import pytest

import runs
import tam
import tiny
from eval import cli, evaluator
from eval.scoring import generation
from eval.tasks.longcontext import archives, longbench, metrics, scrolls, suite


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def bench(tmp_path):
    folder = tmp_path / "bench"
    for task in ("qasper", "samsum", "trec"):
        records = [
            {
                "context": tiny.prose(200 * i + 10, i),
                "input": "the ring token",
                "answers": ["she"],
                "all_classes": ["she"],
            }
            for i in range(3)
        ]
        write_jsonl(folder / f"{task}.jsonl", records)
    for name, value in (("prompt", "The {context}\nAnswer {input} is"), ("maxlen", 6)):
        (folder / f"dataset2{name}.json").write_text(
            json.dumps(dict.fromkeys(longbench.TASKS, value))
        )
    return folder


@pytest.fixture
def scroll(tmp_path):
    for task, about in scrolls.TASKS.items():
        query = "she said\n\n" + (
            " (A) a\n (B) b\n (C) c\n (D) the ring\n\n\n" if task == "quality" else ""
        )
        records = [
            {
                "id": name,
                "pid": f"{name}_{i}",
                "input": query * about.has_query + tiny.prose(300),
                "output": f"ring {i}",
            }
            for i, name in enumerate("abca")
        ]
        write_jsonl(tmp_path / f"scrolls/{task}/validation.jsonl", records)
    return tmp_path / "scrolls"


@pytest.fixture
def prompts(monkeypatch):
    """What the suites send to the model, as (text, tokens, stop tokens)."""
    seen = []

    def spy(model, batch, new_tokens, stop, **options):
        seen.extend((tiny.tokenizer().decode(prompt), len(prompt), stop) for prompt in batch)
        return generation.generate(model, batch, new_tokens, stop, **options)

    monkeypatch.setattr(suite, "generate", spy)
    return seen


@pytest.mark.parametrize(
    ("metric", "prediction", "gold", "score"),
    [
        (metrics.token_f1, "The cat, sat!", "a cat ran", 0.5),
        (metrics.exact_match, "Not mentioned.", "not  mentioned", 1),
        (metrics.rouge_l, "The cat sat", "the cat sat", 2 / 3),
        (metrics.chinese_f1, "北京，大学。", "北京", 2 / 3),
        (metrics.number_match, "Paragraph 3, not 13 or 3", "Paragraph 3", 2 / 3),
        (metrics.edit_similarity, "\n# no\nx = 12", "x = 1", 0.91),
        (partial(metrics.classification, classes=["a", "b", "ab", "c"]), "ab", "ab", 0.5),
    ],
)
def test_metrics(metric, prediction, gold, score):
    assert metric(prediction, gold) == pytest.approx(score, abs=1e-6)


def test_saved_predictions_give_the_published_scores(real_data, tmp_path):
    folder = real_data / "longbench/scored/llama2-7b-chat-4k"
    got = runs.evaluate("longbench", tmp_path, "--predictions", folder)["metrics"]
    want = json.loads((folder / "result.json").read_text())
    assert len(got) == 18
    assert {task: round(score, 2) for task, score in got.items()} == {
        task: want[task] for task in got
    }


def test_what_rouge_cannot_score_is_counted(tmp_path):
    write_jsonl(tmp_path / "qmsum.jsonl", [{"pred": p, "answers": ["a b"]} for p in ("", "a b")])
    result = runs.evaluate("longbench", tmp_path / "out", "--predictions", tmp_path)
    assert result["metrics"] == {"qmsum": pytest.approx(50)}
    assert result["details"]["tasks"]["qmsum"]["unscorable"] == 1


def test_all_21_tasks_run_on_real_records(real_data, tmp_path):
    model = tiny.save(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    flags = [
        "--model",
        model,
        "--data",
        real_data / "longbench",
        "--limit",
        1,
        "--max_new_tokens",
        2,
    ]
    with pytest.warns(UserWarning, match="prompts were cut"):
        scores = runs.evaluate("longbench", tmp_path, *flags)["metrics"]
    assert scores.keys() >= {*longbench.TASKS, "overall_en", "overall_zh"}


def test_the_overall_score_is_the_mean_of_six_categories(tmp_path):
    for task in longbench.TASKS:
        right = task in ("lcc", "qasper")
        write_jsonl(
            tmp_path / f"{task}.jsonl",
            [{"pred": "7" if right else "x", "answers": ["7"], "all_classes": ["7"]}],
        )
    averages = runs.evaluate("longbench", tmp_path / "out", "--predictions", tmp_path)["details"][
        "averages"
    ]
    assert averages["overall_en"] == pytest.approx((50 + 100 / 3) / 6)
    assert averages["overall_zh"] == pytest.approx(50 / 6)


def test_an_overlong_prompt_keeps_its_halves_unless_the_model_is_on_the_ring(
    bench, host, tmp_path, prompts
):
    flags = ["--model", host, "--data", bench, "--tasks", "qasper"]
    with pytest.warns(UserWarning, match="2 prompts were cut to fit 128"):
        cut = runs.evaluate("longbench", tmp_path / "a", *flags)
    whole = runs.evaluate("longbench", tmp_path / "b", *flags, *runs.ON_THE_RING)
    whole_ids = (tiny.tokenizer()(text).input_ids for text, _, _ in prompts[3:5])
    assert {(text, tokens) for text, tokens, _ in prompts[:2]} == {
        (tiny.tokenizer().decode(ids[:61] + ids[-61:]), 128 - 6) for ids in whole_ids
    }
    assert [r["details"]["tasks"]["qasper"]["prompts_cut"] for r in (cut, whole)] == [2, 0]
    assert "overall_en" not in whole["metrics"]
    again = runs.evaluate(
        "longbench", tmp_path / "c", "--predictions", tmp_path / "b/longbench_predictions"
    )
    assert again["metrics"] == {"qasper": whole["metrics"]["qasper"]}


def test_only_some_tasks_use_the_chat_template_and_samsum_stops_at_a_newline(bench, prompts):
    tokenizer = tiny.chat_tokenizer()
    evaluator("longbench", data=bench, limit=1).run(tiny.model(), tokenizer)
    newline = tokenizer("\n").input_ids[0]
    assert [("<user>" in text, newline in stop) for text, _, stop in prompts] == [
        (True, False),
        (False, False),
        (False, True),
    ]


def test_all_7_scrolls_tasks_run_and_keep_their_query(scroll, host, tmp_path, prompts):
    flags = ["--model", host, "--data", scroll, "--limit", 2, "--max_new_tokens", 3]
    with pytest.warns(UserWarning, match="14 prompts were cut"):
        result = runs.evaluate("scrolls", tmp_path, *flags)
    assert result["metrics"].keys() >= {*scrolls.TASKS, "overall"}
    assert runs.samples("scrolls", tmp_path)[0]["answers"] == ["ring 0", "ring 3"]
    assert sum(text.startswith("she said\n\n") for text, _, _ in prompts) == 10
    assert sum("(D) the ring" in text for text, _, _ in prompts) == 2


def test_the_scrolls_score_is_the_mean_of_its_tasks(tmp_path):
    for index, task in enumerate(scrolls.TASKS):
        rows = [
            {"pred": "red ring" if i < index else "x", "answers": ["red ring"]} for i in range(8)
        ]
        write_jsonl(tmp_path / f"{task}.jsonl", rows)
    result = runs.evaluate("scrolls", tmp_path / "out", "--predictions", tmp_path)
    assert result["details"]["averages"]["overall"] == pytest.approx(100 * 3 / 8)


@pytest.mark.parametrize("change", ["nothing", "answer length", "chat template"])
def test_predictions_are_reused_only_if_made_the_same_way(bench, tmp_path, change):
    model = tiny.save(tmp_path / "model", max_position_embeddings=1024)
    flags = ["--model", model, "--data", bench, "--tasks", "qasper", "--limit", 2]
    runs.evaluate("longbench", tmp_path, *flags)
    if change == "answer length":
        (bench / "dataset2maxlen.json").write_text('{"qasper": 3}')
    if change == "chat template":
        tiny.chat_tokenizer().save_pretrained(model)
    reused = runs.evaluate("longbench", tmp_path, *flags)["timing"]["examples_reused"]
    assert reused == (2 if change == "nothing" else 0)


def test_runs_pair_in_any_order_and_with_their_own_predictions(bench, host, tmp_path, refusal):
    flags, (a, b) = ["--model", host, "--data", bench, "--limit", 1], (tmp_path / x for x in "ab")
    runs.evaluate("longbench", a, *flags, "--tasks", "qasper,trec")
    runs.evaluate("longbench", b, *flags, "--tasks", "trec,qasper")
    assert runs.evaluate("compare", tmp_path, a, b)["tasks"]["longbench"]["paired"]
    for _ in range(2):  # scoring predictions must not move them aside
        runs.evaluate("longbench", b, "--predictions", b / "longbench_predictions")
    assert runs.evaluate("compare", tmp_path, a, b)["tasks"]["longbench"]["paired"]
    (bench / "trec.jsonl").write_text((bench / "trec.jsonl").read_text().replace("ring", "man"))
    runs.evaluate("longbench", b, *flags, "--tasks", "trec,qasper")
    assert "different questions" in refusal(cli.main, "compare", a, b, "--out", tmp_path)


def test_scrolls_averages_each_rouge_before_the_geometric_mean(tmp_path):
    rows = [{"pred": "a b c d", "answers": ["a b x y", "d c b a"]}, {"pred": "x", "answers": ["y"]}]
    write_jsonl(tmp_path / "qmsum.jsonl", rows)
    got = runs.evaluate("scrolls", tmp_path / "out", "--predictions", tmp_path)["metrics"]
    assert got == {"qmsum": pytest.approx(100 * (1 / 2 * 1 / 6 * 1 / 4) ** (1 / 3))}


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


def test_mistakes_are_named(bench, scroll, host, tmp_path, refusal):
    def message(task, data, *flags):
        return refusal(
            cli.main, task, "--model", host, "--data", data, "--out", tmp_path / "out", *flags
        )

    assert "question would be cut off" in message("longbench", bench, "--max_length", 16)
    assert "question would be cut off" in message(
        "scrolls", scroll, "--tasks=quality", "--max_length", 110
    )
    assert "Did you mean qasper?" in message("longbench", bench, "--tasks", "qaspar")
    assert "no file for lcc" in message("longbench", bench, "--tasks", "lcc,trec")
    write_jsonl(
        bench / "qasper.jsonl", [{"context": "a", "input": "b", "answers": ["c"]}, {"input": "b"}]
    )
    assert "qasper.jsonl, line 2: no field 'context'" in message("longbench", bench)
    write_jsonl(
        scroll / "qasper/validation.jsonl", [{"id": "a", "input": "q\n\nt", "output": None}]
    )
    assert "withheld" in message("scrolls", scroll)
