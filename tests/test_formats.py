"""Files saved by a release open in every later one. `formats/N` is frozen: never save it again."""

import shutil
from pathlib import Path

import pytest

import runs
from eval.results import read_results

SCORING = ["--data", "text.txt", "--max_length", 32, "--device", "cpu"]


@pytest.fixture(autouse=True)
def format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/formats/1", tmp_path / "saved"))


@pytest.mark.parametrize("model", ["last.ckpt", "export"])
def test_a_saved_model_gives_its_saved_result(model):
    saved = read_results(Path("results"))["perplexity"]
    now = runs.evaluate("perplexity", "now", "--model", model, *SCORING)
    assert now["metrics"] == pytest.approx(saved.metrics, 1e-5)
    (paired,) = runs.evaluate("compare", "both", "results", "now")["tasks"]["perplexity"]["paired"]
    assert (paired["n"], paired["mean"]) == pytest.approx((7, 0), abs=1e-5)


def test_a_saved_run_resumes():
    config = runs.config(Path("."), "host", "text.txt", {"layers": [0]}, {"seq_len": 16})
    trainer = runs.fit(config, "--ckpt_path", "last").trainer
    assert list(runs.scalars(".", "train/lm_loss")) == [5, 6]
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {3}


def test_a_saved_plan_gates_the_same_features():
    flags = ["--model", "host", "--surgery", "sfc_surgery_plan.json", *SCORING]
    assert runs.evaluate("perplexity", "now", *flags)["metrics"]["loss"] == pytest.approx(6.52446)
