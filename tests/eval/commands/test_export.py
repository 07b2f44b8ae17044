import os

import pytest
import torch

import runs
import tam
import tiny
from eval import cli
from tam.hosts.architectures import projections_of
from tam.hosts.conversions import conversions

PROGRAM = """
import sys, torch
from transformers import AutoModelForCausalLM
root, *names = sys.argv[1:]
for name in names:
    try:
        AutoModelForCausalLM.from_pretrained(f"{root}/{name}", trust_remote_code=False)
    except ValueError:
        print("refused", name)
def logits(name):
    model = AutoModelForCausalLM.from_pretrained(f"{root}/{name}", trust_remote_code=True)
    return model(torch.arange(40)[None]).logits
torch.save({name: logits(name) for name in names}, f"{root}/logits.pt")
"""


def test_transformers_loads_an_export_as_the_converted_model_or_not_at_all(tmp_path, checkpoint):
    models = {host: tiny.converted(host, layers=[1]) for host in tiny.HOSTS}
    for host, model in models.items():
        model.save_pretrained(tmp_path / host)
    cli.main(["export", "--model", checkpoint, "--out", str(tmp_path / "trained")])
    models["trained"] = tam.load(checkpoint)[0]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    printed = runs.check(runs.python("-c", PROGRAM, tmp_path, *models, env=environment))
    assert printed.count("refused") == len(models)
    want = {name: model(torch.arange(40)[None]).logits for name, model in models.items()}
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), want)


def test_an_export_loads_here_without_remote_code_and_keeps_its_trained_precision(
    tmp_path, checkpoint, refusal
):
    cli.main(["export", "--model", checkpoint, "--out", str(tmp_path)])
    (exported, _), (original, _) = (
        tam.load(tmp_path, dtype="bfloat16"),
        tam.load(checkpoint, dtype="bfloat16"),
    )
    assert conversions(exported) == conversions(original)
    assert projections_of(exported, 0)[0].weight.dtype == torch.float32
    ids = tiny.tokens(1, 30)
    assert torch.equal(exported(ids).logits, original(ids).logits)
    assert "is not empty" in refusal(cli.main, "export", "--model", checkpoint, "--out", tmp_path)


def test_an_export_of_a_later_format_is_refused(tmp_path, host, refusal):
    assert "no converted layer" in refusal(cli.main, "export", "--model", host, "--out", tmp_path)
    cli.main(["export", "--model", host, "--layers", "0", "--out", str(tmp_path)])
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 9'))
    with pytest.raises(tam.TamError, match="format version 9"):
        tam.load(tmp_path)


def test_a_failed_save_leaves_nothing_that_loads_as_the_stock_model(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr("tam.hosts.saving.write_text", full)
    with pytest.raises(OSError, match="No space"):
        tiny.converted().save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
