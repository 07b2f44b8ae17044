"""Calibration improves recall on a real model: a small version of the README's result."""

import pytest

import runs
import tam
from eval import evaluator


@pytest.mark.hub
def test_a_calibrated_pythia_recalls_more_than_the_gear_alone(tmp_path):
    model, tokenizer = tam.load("EleutherAI/pythia-70m")
    model.config.max_position_embeddings = 256  # so that 1,024 tokens are four times its length
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "host")
    flags = ["--model.host", tmp_path / "host", "--model.length=1024", "--model.steps=12"]
    flags += ["--model.passage=16", "--model.questions=6", "--data.steps_per_text=2"]
    flags += ["--data.source=pydoc", "--trainer.limit_val_batches=0", "--trainer.accelerator=cpu"]
    runs.fit(
        runs.ROOT / "configs/extend_pythia-70m.yaml", *flags, "--trainer.default_root_dir", tmp_path
    )

    task = evaluator("recall", probes=["phrase", "multikey"], lengths=[1024], questions=6)
    gear = task.run(tam.extend(model, 1024, sectors=0), tokenizer).metrics
    calibrated = task.run(*tam.load(tmp_path / "calibration.ckpt")).metrics
    assert gear["facts_exact"] > 0.2  # guessing gets none
    assert calibrated["facts_exact"] > 1.2 * gear["facts_exact"]
    assert calibrated["facts_loss"] < 0.85 * gear["facts_loss"]
    assert calibrated["filler_perplexity"] < 1.1 * gear["filler_perplexity"]
