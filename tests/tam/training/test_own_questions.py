"""A calibration on a user's own questions: what is held out stays so, and the run says which."""

import csv
import json
import random
import shlex
from dataclasses import replace
from itertools import islice

import pytest
import torch

import runs
import tam
import tiny
from checks import every
from eval import cli as eval_cli
from tam.data.learned import Learned
from tam.data.questions import Article, Passage, Question
from tam.data.windows import START
from tam.training.extension.asked import (
    HELD_OUT,
    PEOPLE,
    SEEN,
    SHOWN,
    SPARE,
    UNPLACED,
    USED,
    PeoplesQuestions,
)
from tam.training.summary import how_to_evaluate

CODES = random.Random(1).sample(range(1000, 9999), 120)
LINES = [f"{tiny.prose(10, i).strip()} Room {i} has code {code}." for i, code in enumerate(CODES)]


def fit(folder, host, *flags, lines=LINES, source=None):
    folder.mkdir(exist_ok=True)
    (folder / "doc.txt").write_text("\n".join(lines))
    rows = [f"Code of room {i}?,{code}\n" for i, code in enumerate(CODES)][::3]
    (folder / "q.csv").write_text("".join(["question,answer\n", *rows, "Who?,Nobody\n"]))
    (folder / "filler.txt").write_text(tiny.prose(3000, seed=1))
    config = runs.extension_config(folder, host, str(folder / (source or "filler.txt")))
    own = ["--data.questions", folder / "q.csv", "--data.questions_text", folder / "doc.txt"]
    return runs.fit(config, *own, "--model.far_share=1", "--model.length=1200", *flags)


def statuses(folder):
    with (folder / "question_split.csv").open() as file:
        return {row["question"]: row["status"] for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def run(tmp_path_factory, hosts):
    return (folder := tmp_path_factory.mktemp("own")), fit(folder, hosts("phi"))


def test_the_run_lists_its_questions_and_scores_them_apart_from_planted_facts(run):
    status = statuses(run[0])
    assert (status["Code of room 117?"], status["Who?"]) == (HELD_OUT, UNPLACED)
    assert status["Code of room 0?"] in (USED, SPARE)
    assert USED in status.values()
    scores = torch.load(run[0] / "last.ckpt")["callbacks"]["HeldOutRecord"]["stages"]["end"]
    assert scores["question_loss_n"] == list(status.values()).count(HELD_OUT) > 4
    assert scores["question_loss"] != scores["answer_loss"]


def test_the_suggested_command_scores_none_that_was_trained_on(run, tmp_path, hosts):
    folder, module = run[0], run[1].model
    words = shlex.split(how_to_evaluate(module, module.data, folder / "calibration.ckpt")[-1])
    flags = [*words[words.index("qa") + 1 :], "--max_new_tokens=1"]
    with pytest.warns(UserWarning, match="were trained on, and are left out"):
        runs.evaluate("qa", tmp_path / "ours", *flags)
    asked = {x["question"] for row in runs.samples("qa", tmp_path / "ours") for x in row["answers"]}
    assert asked == {name for name, x in statuses(folder).items() if x in (HELD_OUT, UNPLACED)}

    eval_cli.main(["export", "--model", flags[1], "--out", str(tmp_path / "export")])
    assert Learned.of(tam.load(tmp_path / "export")[0].config) == module.learned
    assert "room" not in (tmp_path / "export/config.json").read_text()
    host = ["--model", hosts("phi"), "--leave_out", tmp_path / "export"]
    runs.evaluate("qa", tmp_path / "host", *host, *flags[2:])
    eval_cli.main(["compare", *(str(tmp_path / x) for x in ("host", "ours")), f"--out={tmp_path}"])
    assert json.loads((tmp_path / "compare.json").read_text())["tasks"]["qa"]["paired"][0]["n"] > 4


def test_questions_that_were_all_trained_on_are_refused(run, tmp_path, refusal):
    (tmp_path / "q.csv").write_text(f"question,answer\nCODE OF ROOM 0,{CODES[0]}\n")
    flags = ["--model", run[0] / "last.ckpt", "--text", run[0] / "doc.txt"]
    assert "trained on all 1" in refusal(eval_cli.main, "qa", *flags, "--data", tmp_path / "q.csv")


def test_the_held_out_text_never_comes_back_as_filler(tmp_path, hosts):
    flags = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    module = fit(tmp_path, hosts("phi"), *flags, source="doc.txt").model
    decode = module.tokenizer.decode
    held_out = "".join(decode(run.tokens) for run in module.people.held_out)
    batches = islice(module.data.stream(START), 12 * module.data.steps_per_text)
    filler = "".join({decode(text) for text, _ in batches})
    facts = [line[line.index("Room") :] for line in LINES]
    assert every(fact not in filler for fact in facts if fact in held_out)
    assert sum(fact in filler for fact in facts) > 60


def test_after_an_edit_a_resumed_run_starts_a_new_baseline_of_unseen_questions(tmp_path, hosts):
    fit(tmp_path, hosts("phi"), "--model.lr=0", "--trainer.max_steps=2")
    edited = [*LINES[12:108], *LINES[:12], *LINES[108:]]
    assert not fit(
        tmp_path, hosts("phi"), "--model.lr=0", "--ckpt_path=last", lines=edited
    ).exit_status
    stages = torch.load(tmp_path / "last.ckpt")["callbacks"]["HeldOutRecord"]["stages"]
    assert stages["resumed"] == pytest.approx(stages["end"])
    assert statuses(tmp_path)["Code of room 9?"] == SEEN


def test_an_instruct_model_gets_every_other_question_as_a_turn():
    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
    )
    text = f"The okapi eats figs. {tiny.prose(200)} The gnu eats hay."
    asked = [Question("What?", [x], text.index(x)) for x in ("figs", "figs", "hay")]
    people = PeoplesQuestions(tokenizer, [Article("", [Passage(text, asked)])], 100)
    plain, turn = ([*map(tokenizer.decode, x[1:3])] for x in people.training[0].questions)
    assert plain == ["\nQuestion: What?\nAnswer:", " figs\n"]
    end = tokenizer.eos_token
    assert turn == [f"<user>Question: What?\nAnswer:{end}<assistant>", f"figs{end}"]


@pytest.fixture(scope="module")
def few_shot(tmp_path_factory, hosts):
    folder = tmp_path_factory.mktemp("few_shot")
    flags = ["--data.few_shot=true", "--model.sectors=3", "--model.text_length=1200"]
    return fit(folder, hosts("phi"), *flags, "--trainer.max_steps=1").model, statuses(folder)


def test_a_worked_example_is_in_the_text_and_is_never_asked_or_scored(few_shot):
    module, status = few_shot
    people, decode = module.people, module.tokenizer.decode
    training, held_out = (
        "".join(decode(run.tokens) for run in own) for own in (people.training, people.held_out)
    )
    asked = {x.number for run in people.training + people.held_out for x in run.questions}
    shown = [(i, x) for i, (_, x) in enumerate(people.asked) if status[x.text] == SHOWN]
    assert len(shown) == training.count("Code of room") > 0
    assert "Code of room" not in held_out
    for number, question in shown:
        assert f": {question.answers[0]}\n" in training.partition(question.text)[2][:15]
        assert number not in asked
        assert module.learned.holds(question)


def test_only_few_shot_training_asks_about_the_last_tokens(few_shot):
    lessons = replace(few_shot[0].lessons, gap=100)
    text = lessons.text(torch.tensor(few_shot[0].data.held_out[0]), "train", 0)

    def near(lessons):
        drawn = (lessons.draw(len(text.tokens), text.questions, range(n)) for n in range(1, 30))
        asked = [(x.stop - q.known_at, q.probe) for x in drawn for q in x.questions]
        assert min(asked)[0] >= 0
        return {probe for back, probe in asked if back < lessons.gap}

    assert near(lessons) == {PEOPLE}
    assert not near(replace(lessons, near_questions=0))
