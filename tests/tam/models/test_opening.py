"""Opening the model that a command names."""

import shutil

import pytest
import torch
from huggingface_hub import constants

import runs

COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def on_the_hub(host, tmp_path, monkeypatch):
    """The id of a tiny model that lies in the hub's cache."""
    repository = tmp_path / "cache/models--org--tiny"
    shutil.copytree(host, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return "org/tiny"


def test_checkpoints_and_results_record_a_hub_model_s_commit(on_the_hub, text, tmp_path):
    runs.fit(runs.config(tmp_path / "run", on_the_hub, text))
    checkpoint = tmp_path / "run/last.ckpt"
    assert torch.load(checkpoint, weights_only=True)["tam"]["host"]["revision"] == COMMIT
    for model in (on_the_hub, checkpoint):
        flags = ["--model", model, "--data", text, "--limit", 1]
        assert runs.evaluate("perplexity", tmp_path, *flags)["model"]["revision"] == COMMIT
