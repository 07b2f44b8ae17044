import json

import datasets
import pytest

import tam
from tam.data.questions import Question, read_own, read_squad

TEXT = "Ada wrote it in 18430, or 1843, in  London."
WANT = [Question("Who, then?", ["Ada", "Lovelace"], 0), Question("When?", ["1843"], 26)]


def own(folder, name, content, text=TEXT):
    (folder / "text.txt").write_text(text)
    (folder / name).write_bytes(content.encode())
    return read_own(folder / "text.txt", folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", 'question,answer\n"Who, then?",Ada\n"Who, then?",Lovelace\nWhen?,1843\n'),
        ("q.CSV", "Quiz\r\n\r\nAnswers;Question\r\nAda;Who, then?\r\nLovelace;Who, then?\r\n"
                  ";\r\n1843;When?"),
        ("q.jsonl", '{"Question": "Who, then?", "answers": ["Ada", "Lovelace"]}\n'
                    '{"question": "When?", "answer": 1843}'),
    ],
)  # fmt: skip
def test_each_way_of_saving_questions_gives_the_same_ones(tmp_path, name, content):
    assert own(tmp_path, name, content).questions == WANT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,reply\nWho?,Ada\n", "needs the columns question and answer"),
        ("q.csv", "question,answer\n ,Ada\n", "line 2: the question is empty"),
        ("q.csv", "question,answer\nWho?,\n", "line 2: the question has no answer"),
        ("q.csv", "question,answer\n", "holds no questions"),
        ("q.jsonl", '{"question": "Who?"}', "line 1: no field 'answer'"),
        ("q.jsonl", '{"question": "Who?", "answer": true}', "must be a str"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, message):
    with pytest.raises(tam.TamError, match=message):
        own(tmp_path, name, content)


def test_an_empty_or_missing_text_is_named(tmp_path):
    with pytest.raises(tam.TamError, match="is empty"):
        own(tmp_path, "q.jsonl", '{"question": "Who?", "answer": "Ada"}', " \n")
    with pytest.raises(tam.TamError, match="as --text"):
        read_squad(tmp_path / "q.jsonl")


def test_the_hubs_rows_give_what_squads_own_file_does(squad, monkeypatch):
    with open(squad) as file:
        rows = [
            {"title": article["title"], "context": paragraph["context"], "question": x["question"]}
            | {"answers": {k: [x["answers"][0][k]] for k in ("text", "answer_start")}}
            for article in json.load(file)["data"]
            for paragraph in article["paragraphs"]
            for x in paragraph["qas"]
        ]
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(rows))
    articles = read_squad(None)
    assert articles == read_squad(squad)
    text, (question,) = articles[0][0]
    assert (text[:5], text[question.start :]) == ("A 0\n\n", "1000.")


@pytest.mark.parametrize("fancy", ["text", "answer"])
def test_an_answer_is_found_whichever_file_came_from_a_word_processor(tmp_path, fancy):
    plain, written = "O'Neil of M\u00e1laga", "O\u2019Neil\u00a0of Ma\u0301laga"
    text, answer = (written, plain) if fancy == "text" else (plain, written)
    found = own(tmp_path, "q.csv", f"question,answer\nWho?,{answer}\n", f"By {text}.")
    assert found == (f"By {plain}.", [Question("Who?", [plain], 3)])
