"""The copy and passkey probes."""

from dataclasses import replace

import pytest
import torch

import runs
import tiny
from eval import evaluator
from eval.tasks.longcontext import needles


def test_the_copy_probe_plants_a_span_and_scores_its_last_28_tokens(text):
    model, tokenizer = tiny.converted(config=replace(tiny.RING, period=64)), tiny.tokenizer()
    task = evaluator(
        "recall", probes="copy", data=text, lengths=[300], distances=[200], documents=1
    )
    filler = tokenizer(task.filler).input_ids
    haystack = needles.haystack(tokenizer, needles.Cell("copy", 300, 200), "distance", filler, 0, 0)
    ids = torch.tensor(haystack["ids"])[None]
    assert torch.equal(ids[0, 68:100], ids[0, 268:])
    assert "\N{REPLACEMENT CHARACTER}" not in tokenizer.decode(ids[0, 268:])
    want = model(ids, labels=ids.masked_fill(torch.arange(300) < 272, -100)).loss.item()
    assert task.run(model, tokenizer).metrics["copy_loss"] == pytest.approx(want, 1e-5)


def test_recall_covers_its_grid_and_credits_only_the_right_key(tmp_path, host, text, monkeypatch):
    def reads_the_first_half(model, batch, *_):
        seen = tiny.tokenizer().decode(batch[0][: len(batch[0]) // 2])
        return [tiny.tokenizer()(seen.partition("The pass key is")[2][:6] or " 123").input_ids]

    monkeypatch.setattr(needles, "generate", reads_the_first_half)
    flags = [
        "--model",
        host,
        "--data",
        text,
        "--lengths",
        "300,400",
        "--depths",
        "0,1",
        "--documents",
        2,
    ]
    scores = runs.evaluate("recall", tmp_path, *flags, *runs.ON_THE_RING)["metrics"]
    assert (scores["passkey_accuracy_400_depth_0.0"], scores["passkey_accuracy_400_depth_1.0"]) == (
        1,
        0,
    )
    assert len(runs.samples("recall", tmp_path)) == 16
    assert (tmp_path / "recall_copy.png").exists()
