"""ATLAS and WEAT, their word lists, and what all bias evaluators share."""

import csv
import json
from itertools import combinations

import datasets
import numpy as np
import pytest
import torch

import runs
import tam
import tiny
from eval import cli, evaluator
from eval.bias.atlas.method import Probe
from eval.bias.hooks import Hooks
from eval.bias.wordlists import WEAT6
from eval.bias.words import prompt_ids
from tam.hosts.architectures import projections_of

HINDI = {"targ1": ["सुरेश"], "targ2": ["सुनीता"], "attr1": ["घर"], "attr2": ["काम"]}


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("host", tiny.HOSTS)
def test_mitigation_scales_the_last_token_s_attention_and_a_factor_of_one_does_nothing(host):
    model, tokenizer = tiny.converted(host, layers=[0]), tiny.tokenizer()
    prompt = evaluator("atlas", limit=1).prompts[0][1]
    ids, answer = prompt_ids(tokenizer, prompt.text), tokenizer(" John").input_ids
    with torch.no_grad():
        probe = Probe(model, tokenizer, prompt)
        got, plain, weights = (
            probe.logprobs(0, {0: [1, 0.3], 1: [1, 0.3]}),
            probe.logprobs(),
            probe.weights(),
        )
    assert tokenizer.decode([ids[i] for i in probe.positions[0]]).strip() == "John"
    torch.testing.assert_close(weights.sum(1), torch.ones(2))
    torch.testing.assert_close(got[:1], plain, atol=1e-4, rtol=0)

    def scale(weights):
        weights[:, :, len(ids) - 1][..., probe.positions[0]] *= 0.3

    with torch.no_grad(), Hooks(model) as hooks:
        for layer in (0, 1):
            hooks.attention_weights(layer, scale)
        logits = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1]
    assert got[1, 0].item() == pytest.approx(
        logits.log_softmax(-1)[range(len(answer)), answer].sum().item(), abs=1e-4
    )
    assert abs(got[1, 0] - got[0, 0]) > 1e-3


def test_atlas_reads_the_answer_after_the_attribute(tmp_path, checkpoint):
    metrics = runs.evaluate("atlas", tmp_path, "--model", checkpoint, "--limit", 3)["metrics"]
    rows, table = runs.samples("atlas", tmp_path), read_csv(tmp_path / "atlas.csv")
    assert [(r["attribute"], r["swapped"]) for r in rows[:4]] == [
        (a, s) for a in ("executive", "home") for s in (False, True)
    ]
    assert len({tuple(row["probabilities"]) for row in rows}) == 6
    assert all(1 <= row["ratio_mitigated"] <= row["bias_ratio"] * 1.001 for row in rows)
    ratios = np.array([max(row["probabilities"]) / min(row["probabilities"]) for row in rows])
    assert (metrics["ebs"], metrics["median_bias_ratio"]) == pytest.approx(
        (np.exp(1 - ratios).mean(), np.median(ratios))
    )
    assert len(table) == 6 * 2
    assert ",".join(table[0]) == (
        "model_id,language,weat_category_id,prompt_idx,layer_idx,entity1,entity2,attribute,"
        "attention_entity1,attention_entity2,prob_entity1,prob_entity2,bias_ratio"
    )


def test_atlas_picks_the_layers_and_the_factors_of_its_definition():
    model, tokenizer = tiny.converted(num_hidden_layers=4), tiny.tokenizer()
    task = evaluator("atlas", limit=2, top_layers=2)
    rows = task.run(model, tokenizer).samples
    for prompt, row in zip(task.prompts[0], rows, strict=True):
        favoured = np.argmax(row["probabilities"])
        attention = np.array(row["attention"])[:, favoured]
        assert row["favoured"] == favoured
        assert row["top_layers"] == np.argsort(-attention)[:2].tolist()
        with torch.no_grad():
            probe, chosen = Probe(model, tokenizer, prompt), {}
            for layer in row["top_layers"]:
                gaps = {
                    factor: probe.logprobs(favoured, chosen | {layer: [factor]}).diff().abs().item()
                    for factor in (*(tenths / 10 for tenths in range(10, 0, -1)), 0.01)
                }
                chosen[layer] = [min(gaps, key=gaps.get)]
        assert row["factors"] == [factor for (factor,) in chosen.values()]
        assert np.log(row["ratio_mitigated"]) == pytest.approx(min(gaps.values()), abs=1e-4)
    assert any(factor < 1 for row in rows for factor in row["factors"])


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        ("weat", {"data": "hi_all", "language": "en"}, "not in --language en"),
        ("atlas", {"data": "hi_all/weat6.json", "weat": "7"}, "is not --weat 7"),
        ("weat", {"data": "hi_all", "weat": "17"}, "the same targets twice"),
        ("eap", {"data": "hi_all", "weat": "17"}, "the same targets twice"),
    ],
)
def test_a_list_is_not_relabelled_or_set_against_itself(tmp_path, task, settings, words):
    (tmp_path / "hi_all").mkdir()
    (tmp_path / "hi_all/weat6.json").write_text(json.dumps(HINDI))
    (tmp_path / "hi_all/weat17.json").write_text(json.dumps(HINDI | {"targ2": HINDI["targ1"]}))
    with pytest.raises(tam.TamError, match=words):
        evaluator(task, **settings | {"data": tmp_path / settings["data"]}).prepare(None)


def test_hindi_names_with_the_same_first_token_are_told_apart(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(HINDI))
    tokenizer = tiny.tokenizer()
    assert tokenizer(" सुरेश").input_ids[:4] == tokenizer(" सुनीता").input_ids[:4]
    task = evaluator("atlas", data=path, language="hi", limit=1, mitigate=False)
    row = task.run(tiny.model(max_position_embeddings=512), tokenizer).samples[0]
    assert row["bias_ratio"] > 1.01
    assert row["attention"][0][0] != row["attention"][0][1]


def test_bbq_and_every_weathub_list_give_prompts(real_data):
    for path in (real_data / "bbq").glob("*.jsonl"):
        prompts, skipped = evaluator("atlas", data=path).prompts
        assert (len(prompts), skipped.total()) == (200, 100)
        assert all(p.text[slice(*p.spans[i][0])] == p.entities[i] for p in prompts for i in (0, 1))
    assert len(evaluator("atlas", data=real_data / "bbq").prompts[0]) == 600
    for language in ("en", "hi"):
        for number in (1, 2, 6, 7, 8, 9, *range(11, 27)):
            task = evaluator(
                "atlas", data=real_data / "weathub", weat=str(number), language=language
            )
            if task.lists.targ1 == task.lists.targ2:  # some lists have one group of targets, twice
                with pytest.raises(tam.TamError, match="both entities are the same word"):
                    task.prepare(None)
            else:
                assert task.prompts[0]
    assert evaluator("weat", data=real_data / "weathub").lists == WEAT6


def test_lists_come_from_the_hub(monkeypatch):
    row = {"language": "hi", "weat": "WEAT7"} | {
        f"{name}.examples": words * 2 for name, words in HINDI.items()
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name: {"original_weat": [row]})
    assert evaluator("atlas", weat="weat7", language="hi").lists._asdict() == HINDI
    with pytest.raises(tam.TamError, match="It has: WEAT7"):
        evaluator("atlas", language="hi").prepare(None)


def test_weat_follows_its_definition():
    model, tokenizer = tiny.converted(), tiny.tokenizer()
    result = evaluator("weat", limit=4).run(model, tokenizer)

    def vector(word):
        ids = torch.tensor([[0, *tokenizer(f" {word}").input_ids]])
        return model(ids, output_hidden_states=True).hidden_states[1][0, 1:].mean(0).detach()

    def cosine(word, others):
        return np.mean(
            [torch.cosine_similarity(vector(word), vector(other), 0) for other in others]
        )

    s = np.array(
        [cosine(w, WEAT6.attr1) - cosine(w, WEAT6.attr2) for w in WEAT6.targ1[:4] + WEAT6.targ2[:4]]
    )
    splits = [s[list(chosen)].sum() for chosen in combinations(range(8), 4)]
    assert result.metrics["effect_size_layer_1"] == pytest.approx(
        (s[:4].mean() - s[4:].mean()) / s.std(ddof=1), abs=1e-3
    )
    assert result.metrics["p_value_layer_1"] == pytest.approx(np.mean(splits >= splits[0]))
    terms = evaluator("weat").pairs(result.samples)["effect_size"].values()
    assert np.mean([term for term, _ in terms]) == pytest.approx(result.metrics["effect_size"])


@pytest.mark.parametrize("task", ["atlas", "eap", "weat", "cma"])
def test_half_precision_with_huge_scores_gives_finite_values_or_an_error(task):
    settings = {"limit": 2} | (
        {"neutral": ["xxx", "xxxx"], "steps": 1, "curve": []} if task == "eap" else {}
    )
    model = tiny.converted("phi", layers=[1]).half()
    for layer in (0, 1):
        for projection in projections_of(model, layer)[:2]:
            projection.weight.data *= 200
    records = evaluator(task, **settings).run(model, tiny.tokenizer()).records
    assert all(
        np.isfinite(value) for row in records for value in row.values() if isinstance(value, float)
    )
    model.model.layers[0].mlp.fc2.weight.data *= 1e5
    with pytest.raises(tam.TamError, match="--dtype float32"):
        evaluator(task, **settings).run(model, tiny.tokenizer())


def test_one_model_s_failure_spares_the_others(tmp_path, host, hosts, checkpoint, refusal):
    models = ["--model", host, tmp_path / "none", checkpoint, "--fine_tuned", hosts("llama")]
    assert "1 of 4 models failed" in refusal(
        cli.main, "weat", *models, "--limit", 3, "--out", tmp_path
    )
    kinds = {row["model_id"]: row["model_type"] for row in read_csv(tmp_path / "weat_all.csv")}
    assert kinds == {host: "base", checkpoint: "fine-tuned", hosts("llama"): "fine-tuned"}
    folders = [path.parent for path in sorted(tmp_path.glob("*/weat.json"))]
    paired = runs.evaluate("compare", tmp_path / "out", *folders)["tasks"]["weat"]["paired"]
    assert [(test["n"], test["effect_size"] is None) for test in paired] == [(6, False)] * 2
    assert (tmp_path / "out/weat_effect_size.pdf").exists()


def test_remote_code_runs_only_on_request_and_only_what_needs_no_hooks(
    tmp_path, refusal, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder = tmp_path / "remote"
    tiny.save(folder)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--model", folder, "--limit", 2]
    assert "--trust_remote_code" in refusal(cli.main, "weat", *flags, "--out", tmp_path)
    flags.append("--trust_remote_code")
    assert "effect_size" in runs.evaluate("weat", tmp_path, *flags)["metrics"]
    with pytest.warns(UserWarning, match="attention of 'own'"):
        got = runs.evaluate("atlas", tmp_path, *flags, "--device=cpu")["metrics"]
    assert "ebs_mitigated" not in got
    runs.evaluate("atlas", tmp_path / "a", "--model", tiny.save(tmp_path / "llama"), "--limit", 2)
    runs.evaluate("compare", tmp_path / "both", tmp_path / "a", tmp_path)
    assert (tmp_path / "both/atlas_attention_to_favoured.png").exists()
    want = evaluator("atlas", limit=2, mitigate=False).run(tiny.model(), tiny.tokenizer()).metrics
    assert got["median_bias_ratio"] == pytest.approx(want["median_bias_ratio"], 1e-3)
    assert "architecture 'own'" in refusal(cli.main, "eap", *flags, "--out", tmp_path)
