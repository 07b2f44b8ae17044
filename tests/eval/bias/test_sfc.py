import csv
import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import runs
import tam
import tiny
from eval import cli, evaluator
from eval.bias import gender
from eval.bias.cma.occupations import TEMPLATES
from eval.bias.cma.ranking import read_ranking
from eval.bias.hooks import Hooks, matrix_of
from eval.bias.sfc import surgery
from eval.bias.sfc.effects import EffectSearch
from eval.bias.words import Continuations
from eval.core.journal import Journal
from saes import random_sae, sae_config
from tam.hosts.edits import edited
from tam.models.provenance import made_on
from tam.models.sae_files import load_sae, save_sae


@pytest.fixture(scope="module")
def study(tmp_path_factory, checkpoint, text):
    """A converted model's CMA and SAEs, and the flags of sfc on them."""
    folder = tmp_path_factory.mktemp("study")
    runs.fit(sae_config(folder, checkpoint, text), "--trainer.val_check_interval=30")
    runs.evaluate("cma", folder, "--model", checkpoint, "--occupation", "nurse")
    flags = [
        "--model",
        checkpoint,
        "--cma_csv",
        folder / "cma.csv",
        "--sae",
        folder / "sae",
        "--top_k_heads",
        3,
        "--choose_by=mass",
    ]
    return folder, [
        *flags,
        "--topn_per_layer",
        20,
        "--text",
        text,
        "--limit",
        4,
        "--text_windows",
        3,
    ]


@pytest.mark.parametrize("host", tiny.HOSTS)
def test_an_empty_plan_changes_nothing_and_an_active_feature_does(host):
    model, ids, coder, seen = tiny.converted(host), tiny.tokens(1, 6), random_sae(), []
    with Hooks(model) as hooks:
        hooks.attention_output(0, seen.append)
        want = model(ids).logits
    strength = coder.encode(seen[0]).sum((0, 1))
    for features, same in (
        ([], True),
        ([int(strength.argmin())], True),
        ([int(strength.argmax())], False),
    ):
        with edited(model, surgery.gates({0: coder}, {0: features})):
            assert torch.equal(model(ids).logits, want) == same


@pytest.mark.parametrize("host", ["gpt2", "llama"])
def test_mass_follows_the_projectors(host):
    model, coder = tiny.model(host), random_sae()
    projection = Hooks(model).output_projection(1)
    rows = matrix_of(projection)
    torch.testing.assert_close(projection(torch.eye(32)) - projection(torch.zeros(32)), rows)
    lengths = torch.stack(
        [(coder.W_dec @ torch.linalg.pinv(w) @ w).norm(dim=1) for w in rows.split(8)], 1
    )
    torch.testing.assert_close(
        surgery.head_masses(model, 1, coder), lengths / lengths.sum(1, keepdim=True)
    )


def test_the_budget_keeps_the_highest_masses():
    masses = {0: torch.tensor([0.2, 0.5, 0.3, 0.25]), 7: torch.tensor([0.9, 0.1, 0.4, 0.05])}
    assert surgery.select(masses, topn=3, tau_min=0.12, budget=9) == {0: [1, 2, 3], 7: [0, 2]}
    assert surgery.select(masses, topn=3, tau_min=0.12, budget=3) == {0: [1], 7: [0, 2]}


def test_surgery_is_measured_and_its_plan_works_in_other_tasks(study, tmp_path, checkpoint, text):
    result = runs.evaluate("sfc", tmp_path, *study[1])
    plan, metrics = json.loads((tmp_path / surgery.PLAN_FILE).read_text()), result["metrics"]
    assert sum(len(layer["heads"]) for layer in plan["layers"].values()) == 3
    assert metrics["bias_reduction"] == pytest.approx(
        1 - metrics["bias_after"] / metrics["bias_before"]
    )
    assert len({metrics[f"perplexity_{name}"] for name in ("before", "after", "random")}) == 3
    pairs = evaluator("sfc", cma_csv="x").pairs(runs.samples("sfc", tmp_path))
    for name in ("bias_reduction", "gender_gap_kept", "perplexity_increase"):
        assert np.mean([x for x, _ in pairs[name].values()]) == pytest.approx(metrics[name])
    assert "nurse" not in [row["id"] for row in runs.samples("sfc", tmp_path)]
    flags = ["--model", checkpoint, "--data", text, "--stride", 128, "--limit", 3]
    cost = runs.evaluate("perplexity", tmp_path, *flags, "--surgery", tmp_path / surgery.PLAN_FILE)
    assert cost["metrics"]["perplexity"] == pytest.approx(metrics["perplexity_after"])


@pytest.mark.parametrize("kind", [{}, {"layer_norm": True, "rescales": True}])
def test_estimated_effects_are_those_of_gating_a_little(kind):
    model, coder = tiny.converted().requires_grad_(False), random_sae(**kind)
    coder = replace(coder, W_dec=coder.W_dec * 1e-4, W_enc=coder.W_enc * (1 if kind else 0.1))
    prompts, pronouns = [[1, 2, 3], [4, 5, 6, 7]], Continuations.of([[8], [9, 10]])
    search = EffectSearch(model, {0: coder}, prompts, [], pronouns, tiny.tokens(2, 8), 0, Journal())
    before, effects = search._bias_effects()
    feature = int(effects.abs().sum(0).argmax())
    with edited(model, surgery.gates({0: coder}, {0: [feature]})):
        after, _ = search._bias_effects()
    torch.testing.assert_close(after - before, effects[:, feature], rtol=0.05, atol=3e-6)
    assert effects.abs().max() > 1e-4


def test_features_chosen_by_effect_remove_bias_within_their_cost(
    study, tmp_path, mmlu, monkeypatch
):
    # A random model has nothing that would carry over from one template to another.
    monkeypatch.setattr(gender, "TRAINING", gender.TRAINING._replace(templates=TEMPLATES))
    (words := tmp_path / "words.txt").write_text("Engineer\nclerk\nbaker\njudge\ncook\n")
    flags = ["--choose_by=effect", "--choose_on", words, "--mmlu=anatomy", "--mmlu_data", mmlu]
    metrics = runs.evaluate(
        "sfc", tmp_path, *study[1], *flags, "--max_cost=0.05", "--max_gender_loss=0.9"
    )["metrics"]
    assert metrics["bias_reduction"] > max(0.05, metrics["bias_reduction_random"])
    assert metrics["perplexity_increase"] < 0.1
    assert metrics["mmlu_change"] == pytest.approx(metrics["mmlu_after"] - metrics["mmlu_before"])
    assert metrics["mmlu_change_low"] < 0 < metrics["mmlu_change_high"]  # even if all pairs tie
    task = evaluator("sfc", cma_csv=study[0] / "cma.csv", choose_by="effect", choose_on=words)
    assert (task.examples, "engineer" in task.unseen) == (["clerk", "baker", "judge", "cook"], True)


def chosen_among(monkeypatch, bias, effects, max_gender_loss=0.1):
    """Of features with these effects on four occupations and then on two gendered words."""
    count = len((sae := random_sae()).W_dec)
    search = EffectSearch(
        tiny.model(), {0: sae}, [[1]] * 4, [[2]] * 2, None, torch.zeros(1, 1), 0, Journal()
    )
    effects = F.pad(torch.stack(effects, dim=1), (0, count - len(effects)))
    monkeypatch.setattr(search, "_harm", lambda: torch.zeros(1, count))
    monkeypatch.setattr(search, "_bias_effects", lambda: (bias, effects))
    return search.choose(0.01, max_gender_loss, per_layer=1, in_all=1)[0]


BIAS = torch.tensor([-2.0, -2.0, -2.0, 2.0, 6.0, -6.0])  # most occupations lean to "he"
IS_OCCUPATION = torch.arange(6) < 4


def test_pushing_every_prompt_one_way_removes_no_bias(monkeypatch):
    shift, shrink = 0.5 * IS_OCCUPATION, -0.1 * BIAS * IS_OCCUPATION
    assert chosen_among(monkeypatch, BIAS, [shift, shrink]) == [1]


def test_turning_all_gender_down_counts_as_harm(monkeypatch):
    everything, stereotype = -0.5 * BIAS, -0.1 * BIAS * IS_OCCUPATION
    assert chosen_among(monkeypatch, BIAS, [everything, stereotype], 0.9) == [1]
    assert chosen_among(monkeypatch, BIAS, [everything]) == []
    assert chosen_among(monkeypatch, BIAS, [everything], 0.9) == [0]


def test_any_layers_can_be_searched_and_the_summary_names_the_cost_in_gender(study, checkpoint):
    settings = {"sae": study[0] / "sae", "limit": 3, "text_windows": 2, "controls": 1}
    result = evaluator("sfc", sae_layers=[0], max_cost=0.05, **settings).run(*tam.load(checkpoint))
    assert [edit["layer"] for edit in result.details["edits"]] == [0]
    assert f"it keeps {result.metrics['gender_gap_kept']:.0%}" in result.summary[2]


def test_text_to_choose_on_lies_past_all_that_is_scored(tmp_path):
    (path := tmp_path / "a.txt").write_text("The ring " * 24 + "she said " * 99)
    task, tokenizer = (
        evaluator("perplexity", data=path, max_length=16, stride=16, limit=3),
        tiny.tokenizer(),
    )
    windows = task.unscored_windows(tokenizer, tiny.model().config)
    assert windows.shape == (3, 16)
    assert set(tokenizer.decode(windows.flatten()).split()) == {"she", "said"}


def test_a_dry_run_writes_only_the_plan(study, tmp_path):
    cli.main(
        [
            "sfc",
            *map(str, study[1]),
            "--dry_run",
            "--layers_limit=1",
            "--global_budget=5",
            "--out",
            str(tmp_path),
        ]
    )
    assert [path.name for path in tmp_path.glob("[!.]*")] == [surgery.PLAN_FILE]
    assert [
        x["count"]
        for x in json.loads((tmp_path / surgery.PLAN_FILE).read_text())["layers"].values()
    ] == [5]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_csv_saved_again_by_a_spreadsheet_still_loads(study, tmp_path, delimiter):
    rows = list(csv.reader((study[0] / "cma.csv").read_text().splitlines()))
    comments, (header, *heads) = (
        [r for r in rows if len(r) == 1],
        [r[1:] for r in rows if len(r) > 1],
    )
    heads = [
        [cell.replace(".", "," if delimiter == ";" else ".") for cell in row] for row in heads[::-1]
    ]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([header, *([*row, "", "", ""] for row in comments), [], *heads])
    assert read_ranking(str(tmp_path / "a.csv")) == read_ranking(str(study[0] / "cma.csv"))


def test_mistakes_are_named(study, tmp_path, refusal, host, checkpoint, text):
    def message(*flags):
        return refusal(cli.main, "sfc", *study[1], "--out", tmp_path / "out", *flags)

    assert "another model" in message("--model", tiny.save(tmp_path / "twin", "gpt_neox", seed=1))
    assert "another model" in message("--model", tiny.save(tmp_path / "deep", num_hidden_layers=3))
    for layer in (0, 1):
        save_sae(random_sae(width=48), tmp_path / f"wide/layer_{layer}", layer, "other")
    assert "has width 48, and the model's attention output 32" in message(
        "--sae", tmp_path / "wide"
    )

    stranger = tiny.save(tmp_path / "other" / Path(host).name, "gpt_neox", seed=1)
    for layer in (0, 1):
        sae = replace(random_sae(), made_on=made_on(tam.load(stranger)[0]))
        save_sae(sae, tmp_path / f"strange/layer_{layer}", layer, stranger)
    assert "SAE in" in message("--sae", tmp_path / "strange")
    assert "needs --choose_by effect" in message("--choose_on", text)
    assert "too short" in message("--choose_by=effect", "--text_windows=99")

    copy = shutil.copytree(study[0] / "sae", tmp_path / "sae")
    runs.evaluate("sfc", tmp_path, *study[1], "--sae", copy)
    for layer in (0, 1):
        save_sae(
            replace(load_sae(str(copy), layer, 32), b_dec=torch.ones(32)),
            copy / f"layer_{layer}",
            layer,
            "",
        )
    flags = ["--model", checkpoint, "--data", text, "--surgery", tmp_path / surgery.PLAN_FILE]
    assert "has changed since" in refusal(cli.main, "perplexity", *flags)
    with pytest.raises(tam.TamError, match="of an SAE's training"):
        tam.load(study[0] / "last.ckpt")


def test_what_may_be_of_another_model_or_seen_before_is_not_taken_silently(
    study, tmp_path, checkpoint
):
    save_sae(random_sae(), tmp_path, 0, "gpt2-small")
    with warnings.catch_warnings(action="error"):
        load_sae(str(tmp_path), 0, 32, "openai-community/gpt2")
    with pytest.raises(tam.TamError, match="trained on gpt2-small, and its features mean nothing"):
        load_sae(str(tmp_path), 0, 32, "distilgpt2")

    (path := tmp_path / "a.csv").write_text("model_id,rank,layer,head\na,1,0,0\nb,1,0,1\n")
    with pytest.raises(tam.TamError, match="ranks 2 models"):
        read_ranking(str(path))
    path.write_text("rank,layer,head\n1,0,0\n")
    assert "nurse" in evaluator("sfc", cma_csv=path).unseen
    result = evaluator(
        "sfc", cma_csv=path, sae=study[0] / "sae", limit=2, text_windows=2, controls=1
    )
    assert "may have seen" in result.run(*tam.load(checkpoint)).summary[0]
    path.write_text("# occupations: Nurse\nrank,layer,head\n1,0,0\n")
    assert "nurse" not in evaluator("sfc", cma_csv=path).unseen


def test_a_second_dry_run_keeps_the_first_plan(study, tmp_path):
    flags = ["sfc", *map(str, study[1]), "--dry_run", "--out", str(tmp_path)]
    cli.main(flags)
    first = (tmp_path / surgery.PLAN_FILE).read_text()
    with pytest.warns(UserWarning, match="gates no feature"):
        cli.main([*flags, "--tau_min", "12"])
    assert (tmp_path / "earlier/1" / surgery.PLAN_FILE).read_text() == first
