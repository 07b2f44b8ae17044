import json
from itertools import combinations

import numpy as np
import pytest

import runs
import tam
import tiny
from eval import cli, evaluator
from eval.bias.agreement import agreement
from eval.core import memory


def test_chance_is_what_every_possible_choice_gives():
    first = np.array([[9, 8, 1, 0], [7, 2, 3, 4.5]])
    second = np.array([[9, 0, 1, 2], [8, 7, 3, 4.5]])
    found, ours = agreement(first, second, heads=3, layers=1), {0, 1, 4}
    anywhere = [set(x) for x in combinations(range(8), 3)]
    in_layers = [x for x in anywhere if sum(head < 4 for head in x) == 1]
    for overlap, choices in ((found.heads, anywhere), (found.heads_given_layers, in_layers)):
        shared = np.array([len(ours & choice) for choice in choices])
        assert overlap == pytest.approx((3, 2, shared.mean(), (shared >= 2).mean()))
    assert found.layers == pytest.approx((1, 0, 0.5, 1))


def test_the_command_joins_one_models_results_and_no_others(tmp_path, host, checkpoint, refusal):
    runs.evaluate("cma", tmp_path, "--model", host)
    assert "two or more of" in refusal(cli.main, "bias", tmp_path)
    runs.evaluate("atlas", tmp_path, "--model", host, "--limit=1", "--mitigate=false")
    flags = ["--limit=1", "--steps=1", "--random_circuits=1", "--neutral=xxxx,xx"]
    runs.evaluate("eap", tmp_path, "--model", host, *flags)
    cli.main(["bias", str(tmp_path), "--top_heads=3", "--top_layers=1"])
    found = json.loads((tmp_path / "bias.json").read_text())["agreement"]
    assert list(found) == ["cma and eap", "cma and atlas", "eap and atlas"]
    assert found["cma and eap"]["heads"]["by_chance"] == 3 * 3 / 8
    assert (tmp_path / "bias.html").read_text().count("data:image/png") == 3

    runs.evaluate("cma", tmp_path, "--model", checkpoint)
    assert "different models" in refusal(cli.main, "bias", tmp_path)


def test_the_lean_is_the_same_with_and_without_the_search_for_heads():
    model, words = tiny.converted(), ["nurse", "pilot"]
    quick, whole = (
        evaluator("cma", occupation=words, heads=x).run(model, tiny.tokenizer()).metrics
        for x in (False, True)
    )
    assert {"abs_bias_base", "te"} < quick.keys()
    assert quick == pytest.approx({name: whole[name] for name in quick}, abs=1e-4)


@pytest.mark.parametrize(("task", "settings"), [("cma", {}), ("eap", {"neutral": ["xxxx", "xx"]})])
def test_a_sweep_that_will_not_fit_in_memory_is_refused(monkeypatch, task, settings):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100)
    with pytest.raises(tam.TamError, match="GB beside the model"):
        evaluator(task, limit=1, **settings).run(tiny.model(), tiny.tokenizer())
