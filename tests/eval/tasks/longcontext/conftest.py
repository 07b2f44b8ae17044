import json

import pytest

import tiny
from eval.tasks.longcontext import longbench, scrolls


@pytest.fixture
def write_jsonl():
    def write(path, records):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))

    return write


@pytest.fixture
def bench(tmp_path, write_jsonl):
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
def scroll(tmp_path, write_jsonl):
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
