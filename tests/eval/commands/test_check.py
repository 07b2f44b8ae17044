import json
import math
import shutil

import pytest
import torch

import runs
import tiny
from eval import cli
from eval.commands.check import command, lines
from eval.commands.check.budget import Budget
from eval.commands.check.pace import Pace
from eval.commands.check.settings import CheckSettings
from eval.core.paired import difference
from tam.hosts.context import declare_length

QUICK = ["--minutes", 0.001, "--device", "cpu"]
PHI = Pace(token=0.025, logits=0.002, step=0.3, doubling=16000)  # about phi-1_5's on two cores


def verdicts(result):
    return {line["measure"].partition(",")[0]: line["verdict"] for line in result["lines"]}


@pytest.fixture(scope="module")
def long_host(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=512)


def test_a_neutral_swap_changes_no_score_and_a_second_run_repeats_nothing(
    tmp_path, long_host, text, mmlu, capsys
):
    flags = ["--model", long_host, *runs.ON_THE_RING, "--data", text, "--mmlu", mmlu, *QUICK]
    first = runs.evaluate("check", tmp_path, *flags)
    scores = [
        x for x in first["lines"] if "MB" not in x["measure"] and "second" not in x["measure"]
    ]
    assert [(x["verdict"], x["change"]) for x in scores] == [
        ("unclear", pytest.approx(0, abs=1e-5))
    ] * 5
    assert len(first["lines"]) == 9
    printed, page = capsys.readouterr().out, (tmp_path / "check.html").read_text()
    assert all(line["measure"] in printed and line["measure"] in page for line in first["lines"])

    assert runs.evaluate("check", tmp_path, *flags) == first
    for side in ("before", "after"):
        again = json.loads((tmp_path / side / "perplexity.json").read_text())
        assert again["timing"]["examples_reused"] == again["n"] == 8


def test_a_damaged_checkpoint_fails_and_missing_data_is_listed(tmp_path, host, text):
    model = {
        "torus": {"depth": 2, "gate": True},
        "transfer_steps": 0,
        "lm_steps": 40,
        "lm_lr": 0.01,
    }
    runs.fit(runs.config(tmp_path, host, text, model, logger=False))
    cli.main(["export", "--model", str(tmp_path / "last.ckpt"), "--out", str(tmp_path / "good")])
    runs.fit(runs.config(tmp_path / "next", str(tmp_path / "good"), text, model | {"lm_steps": 1}))
    content = torch.load(tmp_path / "next/last.ckpt")
    content["state_dict"] = {name: torch.randn_like(x) for name, x in content["state_dict"].items()}
    torch.save(content, tmp_path / "damaged.ckpt")

    flags = ["--tasks", "perplexity,mmlu", "--data", text, "--mmlu", tmp_path / "absent", *QUICK]
    good = runs.evaluate(
        "check", tmp_path / "a", "--model", tmp_path / "good", *flags, "--fail_if_worse"
    )
    assert verdicts(good) == {"Perplexity": "better", "MMLU": "not run"}
    assert good["lines"][1]["reason"] == f"--mmlu {tmp_path / 'absent'} does not exist."
    damaged = ["--model", tmp_path / "damaged.ckpt", *flags]
    assert verdicts(runs.evaluate("check", tmp_path / "b", *damaged))["Perplexity"] == "worse"
    with pytest.raises(SystemExit, match=f"^{command.WORSE}$"):
        runs.evaluate("check", tmp_path / "b", *damaged, "--fail_if_worse")


def test_a_model_that_gives_no_score_is_worse(tmp_path, checkpoint, text):
    content = torch.load(checkpoint)
    content["state_dict"] = {name: x * math.nan for name, x in content["state_dict"].items()}
    torch.save(content, tmp_path / "nan.ckpt")
    flags = ["--model", tmp_path / "nan.ckpt", "--tasks", "perplexity", "--data", text, *QUICK]
    (line,) = runs.evaluate("check", tmp_path, *flags)["lines"]
    assert (line["verdict"], "non-finite" in line["reason"]) == ("worse", True)


def test_what_has_no_host_is_refused(tmp_path, host, refusal):
    assert "is its own host" in refusal(cli.main, "check", "--model", host)
    old = shutil.copytree(runs.ROOT / "tests/formats/1/export", tmp_path / "export")
    assert "Give --host" in refusal(cli.main, "check", "--model", old)
    assert "--minutes" in refusal(cli.main, "check", "--model", host, "--minutes", 0)


def test_more_minutes_buy_longer_texts_and_more_of_them(mmlu):
    config = tiny.model(max_position_embeddings=2048).config
    declare_length(config, 8192, ())
    asked = CheckSettings(mmlu=str(mmlu))
    short, long = (Budget(asked, PHI, config).plan(asked.tasks, 60 * n) for n in (10, 120))
    assert (short["recall"]["lengths"], long["recall"]["lengths"]) == ([512, 2048], [2048, 8192])
    read = [
        plan["perplexity"]["limit"] * plan["perplexity"]["max_length"] for plan in (short, long)
    ]
    assert read[1] > 8 * read[0]


def test_an_extended_models_perplexity_is_never_taken_within_its_collar():
    config = tiny.model(max_position_embeddings=2048).config
    plan = Budget(CheckSettings(), PHI, config, collar=512).plan(["perplexity"], seconds=1)
    assert plan["perplexity"]["max_length"] == 1024


def test_four_lucky_answers_are_no_verdict():
    before = {str(i): (0.0, 1.0) for i in range(100)}
    for wins, verdict in ((4, "unclear"), (6, "better")):
        found = difference(before, before | {str(i): (1.0, 1.0) for i in range(wins)})
        assert found.low > 0
        assert lines._line("", (0, 0), found, gain=1).verdict == verdict
