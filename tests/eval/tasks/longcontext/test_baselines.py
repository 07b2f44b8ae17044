"""The rivals of `--extend`."""

import pytest
import torch

import runs
import tiny
from eval import cli
from eval.tasks.longcontext.baselines import baseline


def test_the_sliding_window_holds_its_anchors_just_behind_it():
    model, ids, j = tiny.model(num_hidden_layers=1), tiny.tokens(1, 300), torch.arange(300)
    seen, offsets = (j < 64) | (299 - j < 20), (299 - j).clamp(max=20)
    want = model(ids, seen[None].long(), position_ids=20 - offsets[None]).logits[:, -1]
    baseline("sliding_window", 20, model.config).apply(model)
    torch.testing.assert_close(model(ids).logits[:, -1], want, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("flag", "scheme"),
    [
        ("yarn", {"rope_type": "yarn", "original_max_position_embeddings": tiny.CONTEXT}),
        ("dynamic_ntk", {"rope_type": "dynamic"}),
    ],
)
def test_scaled_positions_are_those_of_transformers(tmp_path, hosts, text, flag, scheme):
    rotary = {**tiny.model("phi").config.rope_parameters, **scheme, "factor": 4.0}
    scaled = tiny.save(tmp_path / "scaled", "phi", rope_parameters=rotary)
    flags = ["--data", text, "--max_length", 400, "--limit", 1]
    got = runs.evaluate("perplexity", tmp_path, "--model", hosts("phi"), f"--{flag}", 4, *flags)
    with pytest.warns(UserWarning, match="past the 128 tokens"):
        want, plain = (
            runs.evaluate("perplexity", tmp_path, "--model", model, *flags)["metrics"]
            for model in (scaled, hosts("phi"))
        )
    assert got["metrics"] == want != plain


def test_a_baseline_is_recorded_as_the_base_model_with_its_flag(tmp_path, host, text):
    flags = ["--model", host, "--data", text, "--limit", 1, "--self_extend", "4,16"]
    model = runs.evaluate("perplexity", tmp_path, *flags)["model"]
    assert (model["type"], model["layers"], model["self_extend"]) == ("base", {}, [4, 16])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--extend 400 --yarn 4", "--extend and --yarn are rival methods"),
        ("--layers 0 --sliding_window 9", "--sliding_window is a baseline"),
        ("--sliding_window 128", "must be below 128"),
        ("--self_extend 4", "takes GROUP,WINDOW"),
        ("--dynamic_ntk 0.5", "must be above 1"),
    ],
)
def test_a_baseline_that_cannot_work_is_refused(host, refusal, flags, message):
    assert message in refusal(cli.main, "chat", "--model", host, *flags.split())
