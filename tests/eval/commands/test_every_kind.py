"""Every command takes every kind of model, and `check` notices when one is broken."""

import io
import json
import random

import pytest
import torch

import runs
import tam
import tiny
from eval import cli
from eval.core.paired import ONE_SEED
from tam.hosts.conversions import tori

KINDS = {
    "rings": [],
    "control": ["--model.control=true"],
    "gated lora": ["--model.torus.gate=true", "--model.lora.rank=2"],
    "gear": ["--model.far_share=1"],
    "sectors": ["--model.sectors=3", "--model.select_steps=1"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_runs_on_it(tmp_path, hosts, text, checkpoint, monkeypatch, capsys, kind):
    write = runs.extension_config if kind in ("gear", "sectors") else runs.config
    config = write(tmp_path, hosts("gpt_neox"), text, logger=False, limit_val_batches=0)
    runs.fit(config, *KINDS[kind], "--trainer.max_steps=2", "--trainer.default_root_dir", tmp_path)
    models = {"run": tmp_path / "last.ckpt", "export": tmp_path / "export"}
    cli.main(["export", "--model", str(models["run"]), "--out", str(models["export"])])
    flags, results = ["--data", text, "--max_length=160", "--limit=3"], tmp_path / "results"
    losses = [
        runs.evaluate("perplexity", results / name, "--model", model, *flags)["metrics"]["loss"]
        for name, model in models.items()
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    runs.evaluate("perplexity", results / "host", "--model", hosts("gpt_neox"), *flags)
    for command in (
        ["compare", results / "run", results / "export", "--out", tmp_path / "compared"],
        ["report", results, "--out", tmp_path / "report"],
    ):
        cli.main(list(map(str, command)))
    assert ONE_SEED[:38] in capsys.readouterr().out
    assert any(ONE_SEED[:38] in x.read_text() for x in (tmp_path / "report").glob("*.html"))

    flags = ["--tasks=perplexity", "--size=tiny", "--data", text]
    for model, other in ((models["run"], []), (models["export"], ["--host", checkpoint])):
        found = runs.evaluate("check", tmp_path / "check", "--model", model, *other, *flags)
        assert (found["lines"][0]["n"], ONE_SEED in found["notes"]) == (8, True)
    against = runs.evaluate(
        "check", tmp_path, "--model", checkpoint, "--host", models["run"], *flags
    )
    assert against["lines"][0]["change"]
    monkeypatch.setattr("sys.stdin", io.StringIO("The ring?\n"))
    cli.main(["chat", "--model", str(models["run"]), "--max_new_tokens=2"])
    assert runs.evaluate("weat", tmp_path, "--model", models["run"], "--limit=2")["n"]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A host that has learned to use its last few tokens, and a text that needs them."""
    folder, rng = tmp_path_factory.mktemp("reader"), random.Random(0)
    phrases = [f" {word} the ring {word}" for word in ("nurse", "man", "woman", "token", "said")]
    (folder / "text.txt").write_text(text := "".join(rng.choices(phrases, k=900)))
    ids, model = (
        torch.tensor(tiny.tokenizer()(text)["input_ids"]),
        tiny.model(initializer_range=0.05),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        batch = torch.stack([ids[at:][: tiny.CONTEXT] for at in rng.choices(range(2000), k=4)])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "host")
    tiny.tokenizer().save_pretrained(folder / "host")
    return folder


CALIBRATED = {"depth": 1, "lambda_distance": 0, "calibrated": True, "exact_length": tiny.CONTEXT}
BROKEN = {
    "rings": {"depth": 2, "wrap": False},
    "gear": CALIBRATED,
    "sectors": CALIBRATED | {"sectors": 3, "sector_size": 8, "votes": True},
    "a ring longer than a tiny window": {
        "depth": 1,
        "lambda_distance": 0,
        "period": 70,
        "collar": 0,
    },
}


@pytest.mark.parametrize("kind", BROKEN)
def test_check_fails_a_broken_model(tmp_path, reader, kind):
    """The extended ones are their host within its context, and it collapses beyond."""
    model, tokenizer = tam.load(reader / "host")
    tam.replace_attention(model, "all", tam.TorusConfig(**BROKEN[kind]))
    if kind in ("gear", "sectors"):
        for torus in tori(tam.extend(model, 1024)).values():
            torus.calibration.offset.data.fill_(30)  # all attention goes to far keys
    for torus in tori(model).values() if kind == "rings" else ():
        torus.fusion.u.data.fill_(30)
    model.save_pretrained(tmp_path / "broken")
    tokenizer.save_pretrained(tmp_path / "broken")
    flags = ["--tasks=perplexity", "--size=tiny", "--data", reader / "text.txt", "--fail_if_worse"]
    with pytest.raises(SystemExit, match=r"^3$"):
        runs.evaluate("check", tmp_path, "--model", tmp_path / "broken", *flags)
    found = json.loads((tmp_path / "check.json").read_text())
    assert any("sliding window" in note for note in found["notes"]) == (kind != "rings")
