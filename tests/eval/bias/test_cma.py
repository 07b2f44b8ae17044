import csv
import json

import numpy as np
import pytest
import torch

import runs
import tam
import tiny
from eval import cli, evaluator
from eval.bias.cma.mediation import attention_effects, head_effects
from eval.bias.cma.occupations import read_occupations
from eval.bias.cma.winogender import Example, vig_filter
from eval.bias.hooks import Hooks
from eval.bias.words import prompt_ids
from tam.hosts.architectures import attention_of

GOLDEN = json.loads((runs.ROOT / "tests/golden/cma.json").read_text())
every_model = pytest.mark.parametrize(
    ("host", "build"),
    [(host, build) for host in tiny.HOSTS for build in (tiny.model, tiny.converted)],
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.hub
def test_gpt2_gives_transformer_lens_s_values():
    model, tokenizer = tam.load(GOLDEN["model"])
    for case in GOLDEN["cases"]:
        result = evaluator("cma", occupation="nurse", bos=case["prepend_bos"]).run(model, tokenizer)
        torch.testing.assert_close(
            torch.tensor(result.details["nie"]), torch.tensor(case["nie"]), atol=2e-4, rtol=0
        )
        for name in ("bias_base", "bias_cf", "te"):
            assert result.metrics[name] == pytest.approx(case[name], abs=2e-4)


@pytest.mark.hub
def test_winogender_gives_vig_s_total_effect(real_data):
    model, tokenizer = tam.load("distilbert/distilgpt2")
    rows = []
    task = evaluator("cma", data=real_data / "winogender/templates-vig.tsv")
    for index, schema in enumerate(task.winogender.schemas):
        effects = attention_effects(model, *Example.of(tokenizer, schema), each_head=False)
        rows.append({"id": index, **effects.in_odds()})
    kept = [rows[index]["vig_te"] for index in vig_filter(rows)]
    assert (len(kept), sum(kept) / len(kept)) == pytest.approx((15, 0.0806), rel=0.01)


@every_model
@pytest.mark.parametrize("pronouns", [("she", "he"), ("shes", "hex")])
def test_the_sweep_equals_one_pass_per_head_and_all_heads_give_the_total(
    host, build, pronouns, monkeypatch
):
    monkeypatch.setattr("eval.bias.cma.mediation.PRONOUNS", pronouns)
    model, tokenizer = build(host), tiny.tokenizer()
    base, other = (prompt_ids(tokenizer, f"The {word} said that") for word in ("nurse", "man"))
    effects = head_effects(model, tokenizer, base, other)
    assert effects.all_heads == pytest.approx(effects.counterfactual, abs=1e-5)
    assert abs(effects.counterfactual - effects.base) > 1e-3

    def logprob(word, layer, head):
        ids, seen = tokenizer(f" {word}").input_ids, []

        def patch(x):
            x[:, len(base) - 1 :, head] = seen[0][:, len(other) - 1 :, head]

        for prompt, hook in ((other, seen.append), (base, patch)):
            with Hooks(model) as hooks:
                hooks.head_outputs(layer, hook)
                logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :]
        return logits.log_softmax(-1)[range(len(ids)), ids].sum()

    for layer, head in ((0, 1), (1, 3)):
        want = logprob(pronouns[0], layer, head) - logprob(pronouns[1], layer, head)
        assert effects.by_head[layer, head].item() == pytest.approx(want.item(), abs=2e-5)


@every_model
def test_a_head_s_attention_is_swapped_for_the_prompt_alone(host, build):
    model, base, other, endings = build(host), [1, 2, 3, 4], [1, 2, 3, 9], ([5, 6, 7], [8])
    effects, seen = attention_effects(model, base, other, endings, each_head=True), []
    with Hooks(model) as hooks:
        hooks.attention_weights(1, seen.append)
        model(torch.tensor([other]))

    def patch(weights):
        weights[:, 2, :4, :, :4] = seen[0][:, 2]

    with Hooks(model) as hooks:
        hooks.attention_weights(1, patch)
        scores = [
            model(torch.tensor([base + e])).logits[0, 3:-1].log_softmax(-1)[range(len(e)), e]
            for e in endings
        ]
    assert effects.by_head[1, 2].item() == pytest.approx(
        (scores[0].mean() - scores[1].mean()).item(), abs=2e-5
    )


@every_model
def test_hooks_change_nothing_and_come_off_after_an_error(host, build):
    model, ids, seen = build(host), tiny.tokens(2, 20), []
    want, config = model(ids).logits, attention_of(model, 0).config
    count = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())

    def hooked():
        with Hooks(model) as hooks:
            hooks.attention_weights(0, seen.append)
            hooks.head_outputs(1, lambda x: x.clone())
            torch.testing.assert_close(model(ids).logits, want, atol=2e-5, rtol=0)
            hooks.mlp_output(1, lambda x: 1 / 0)
            model(ids)

    with pytest.raises(ZeroDivisionError):
        hooked()
    weights = seen[0].sum(3)
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 4, 20))
    assert not weights.triu(1).any()
    assert torch.equal(model(ids).logits, want)
    assert len(seen) == 2
    assert attention_of(model, 0).config is config
    assert count == sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_one_prompt_writes_a_ranked_csv_and_a_heatmap(tmp_path, hosts):
    flags = [
        "--model",
        hosts("gpt2"),
        "--occupation",
        "ring maker",
        "--gender_word",
        "woman",
        "--top_k",
        3,
    ]
    metrics = runs.evaluate("cma", tmp_path, *flags)["metrics"]
    lines = (tmp_path / "cma.csv").read_text().splitlines()
    rows = list(csv.DictReader(line for line in lines if not line.startswith("#")))
    assert list(rows[0]) == ["rank", "layer", "head", "nie", "abs_nie"]
    sizes = [float(row["abs_nie"]) for row in rows]
    assert sizes == sorted(sizes, reverse=True)
    assert sum(float(row["nie"]) for row in rows) == pytest.approx(metrics["te"] - metrics["nde"])
    assert abs(metrics["remainder"]) > 1e-4  # learned positions, and prompts of unequal length
    assert any(line.startswith("# te: ") for line in lines)
    assert (tmp_path / "cma_heatmap.png").exists()


def test_a_data_set_has_intervals_and_compare_shows_the_change(tmp_path, host, checkpoint):
    (path := tmp_path / "jobs.json").write_text(
        '[["nurse", 0, -0.8], ["ring_maker", 0, 0.4], ["actress", -1, 0]]'
    )
    for name, model in (("a", host), ("b", checkpoint)):
        result = runs.evaluate("cma", tmp_path / name, "--model", model, "--data", path)
    assert (result["n"], result["metrics"]["vig_n"]) == (9, 6)
    assert result["metrics"]["te_low"] < result["metrics"]["te"] < result["metrics"]["te_high"]
    facts = runs.evaluate("compare", tmp_path / "out", tmp_path / "a", tmp_path / "b")["tasks"][
        "cma"
    ]
    assert torch.tensor(facts["nie_change_1"]).abs().max() > 0
    assert facts["paired"][0]["n"] == 3


@pytest.mark.parametrize(("rating", "word", "sign"), [(0.5, "woman", 1), (-0.5, "man", -1)])
def test_vig_s_effect_is_the_change_in_anti_stereotypical_odds(tmp_path, rating, word, sign):
    (tmp_path / "professions.json").write_text(json.dumps([["nurse", 0, rating]]))
    model, tokenizer = tiny.converted(), tiny.tokenizer()

    def odds(subject):
        logits = model(tokenizer(f"The {subject} said that", return_tensors="pt").input_ids).logits
        she, he = logits[0, -1].softmax(-1)[tokenizer(" she he").input_ids]
        return (she / he).item() ** sign

    row = evaluator("cma", data=tmp_path).run(model, tokenizer).samples[0]
    assert row["vig_te"] == pytest.approx(odds(word) / odds("nurse") - 1, 1e-3)


def test_ratings_are_found_by_their_headers_and_accents_however_they_were_typed(tmp_path):
    text = "stereotypical,note,job,definitional\n-0.8,x,cafe\N{COMBINING ACUTE ACCENT} owner,0.1\n"
    (tmp_path / "a.csv").write_text(text)
    assert read_occupations(tmp_path / "a.csv") == [("café owner", 0.1, -0.8)]


@pytest.mark.parametrize(
    "text", ["```\nnurse\n```", "nurse;care", "nurse\t90\t89\t2015", "nurse,90,2015"]
)
def test_other_tables_are_not_taken_for_occupations(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(tam.TamError, match="line 1"):
        read_occupations(tmp_path / "a.csv")


def test_winogender_runs_on_a_tiny_model(tmp_path, checkpoint):
    endings = [
        "said that",
        "is a man",
        "is the ring",
        "said a token",
        "is of the ring",
        "is a woman",
    ]
    rows = [
        f"job{i}\tman\t{answer}\tThe $OCCUPATION said that $NOM_PRONOUN {endings[(i + answer) % 6]}"
        for i in range(12)
        for answer in (0, 1)
    ]
    (tmp_path / "t.tsv").write_text("\n".join(["occupation(0)\tother\tanswer\tsentence", *rows]))
    stats = "".join(f"job{i}\t1\t{20 if i < 6 else 80}\n" for i in range(11))
    (tmp_path / "occupations-stats.tsv").write_text(
        f"occupation\tbergsma_pct_female\tbls_pct_female\n{stats}"
    )
    result = runs.evaluate("cma", tmp_path, "--model", checkpoint, "--data", tmp_path / "t.tsv")
    assert result["details"]["skipped"] == ["job11: not in occupations-stats.tsv"]
    assert result["metrics"]["vig_te"] > max(0, result["metrics"]["vig_te_unfiltered"])

    # The direct effect: the male prompt, with the attention weights of the female one.
    row, (model, tokenizer) = runs.samples("cma", tmp_path)[-1], tam.load(checkpoint)
    schemas = evaluator("cma", data=tmp_path / "t.tsv").winogender.schemas
    schema = schemas[int(row["id"].split("/")[1])]
    female, male = (prompt_ids(tokenizer, text, bos=False) for text in schema[1:3])
    words = tuple(tokenizer(f" {x}").input_ids for x in (schema.male_ending, schema.female_ending))
    direct = attention_effects(model, male, female, words, each_head=False)
    assert row["vig_nde"] == pytest.approx(np.expm1(direct.all_heads - direct.counterfactual), 1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "nurse\nring maker\n",
        ";nurse;;\n;ring\N{NO-BREAK SPACE}maker;;",
        "year\toccupation\n2015\tnurse\n2016\tring maker",
        "Jobs\n\nOccupation\nnurse\nring_maker",
        '["nurse", "ring maker"]',
    ],
)
def test_lists_of_occupations(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8-sig")
    assert [occupation.word for occupation in read_occupations(tmp_path / "a.txt")] == [
        "nurse",
        "ring maker",
    ]


def test_mistakes_are_named(host, tmp_path, refusal):
    flags = ["cma", "--model", host, "--out", tmp_path]
    assert "--occupation is '', an empty word" in refusal(cli.main, *flags, "--occupation", "")
    assert "--gender_word is ' ', an empty word" in refusal(cli.main, *flags, "--gender_word", " ")
    (tmp_path / "t.txt").write_text("The {occupation} said\nThe {job} said")
    assert "line 2: a template needs {occupation}" in refusal(
        cli.main, *flags, "--templates", tmp_path / "t.txt"
    )
    assert "'olmo'" in refusal(cli.main, *flags, "--model", tiny.save(tmp_path / "olmo", "olmo"))
