"""A user's mistake gets one short message and a non-zero exit, before any weights are loaded."""

import shutil
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM

import runs
import tiny
from eval.cli import main as evaluate
from tam.training.cli import main as train


@pytest.fixture
def no_weights(monkeypatch, checkpoint):
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded")
    )


@pytest.fixture
def perplexity(refusal, host, text, tmp_path, no_weights):
    defaults = ["--model", host, "--data", text, "--out", tmp_path / "out"]
    return lambda *flags: refusal(evaluate, "perplexity", *defaults, *flags)


@pytest.fixture
def fit(refusal, host, text, tmp_path):
    return lambda *flags: refusal(
        train, "fit", "--config", runs.config(tmp_path, host, text), *flags
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "--layers 0 --torus.depth 3",
            "depth 3 does not divide the 4 KV heads. Use one of 1, 2, 4",
        ),
        ("--layers 0,7", "layer 7 is out of range. Give a list of indices from 0 to 1"),
        ("--torus.depth 2", "need --layers"),
        ("--layers 0 --torus.backend flash2 --device cpu", "a CUDA device"),
        ("--model checkpoints/none.ckpt", "does not exist"),
        ("--model ./none", "does not exist"),
        ("--data none.txt", "none.txt does not exist"),
        ("--max_length 16 --stride 17", "--stride 17 would skip text"),
        ("--limit 0", "--limit must be a whole number of at least 1, not 0"),
        ("--limit many", "many"),
        ("--max_length 100000000", "over the limit of 16,777,216"),
        ("--batch_size 100000000", "over the limit of 1,048,576"),
        ("--lenght 4", "--lenght"),
        ("--device tpu", "auto, cuda, mps, cpu"),
        ("--device cuda:99", "not available"),
        ("--quantize 3bit", "3bit"),
    ],
)
def test_wrong_flags(perplexity, flags, words):
    assert words in perplexity(*flags.split())


def test_an_unsupported_architecture(perplexity, tmp_path):
    message = perplexity("--model", tiny.save(tmp_path / "olmo", "olmo"), "--layers", "0")
    assert "'olmo'" in message
    assert "phi, gpt_neox, llama, qwen2, gpt2, olmo2" in message


def test_input_longer_than_a_model_can_take(perplexity, fit, hosts):
    assert "--max_length 129 is longer" in perplexity("--model", hosts("gpt2"), "--max_length", 129)
    assert "data.seq_len 129 is longer" in fit("--model.host", hosts("gpt2"), "--data.seq_len", 129)


def test_an_empty_or_short_text(perplexity, fit, tmp_path):
    (path := tmp_path / "a.txt").write_text("")
    assert "a.txt is empty" in perplexity("--data", path)
    path.write_text("The ring")
    assert "shorter than one window" in fit("--data.source", path)


def test_an_unreachable_hub_points_to_local_data(perplexity, fit, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    assert "a local copy with --data, or set TAM_DATA" in perplexity("--data", "null")
    assert "a local copy with --data.source" in fit("--data.source", "openwebtext")


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty"])
def test_a_damaged_checkpoint(perplexity, fit, checkpoint, tmp_path, damage):
    data = bytearray(Path(checkpoint).read_bytes())
    start = data.find(runs.weights(Path(checkpoint).parent).popitem()[1].numpy().tobytes())
    data[start] ^= 1
    (path := tmp_path / "bad.ckpt").write_bytes(
        data[: {"truncated": -500, "flipped": None, "empty": 0}[damage]]
    )
    assert "not a whole checkpoint" in perplexity("--model", path)
    assert "not a whole checkpoint" in fit("--ckpt_path", path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content["state_dict"].popitem(), "lacks trained parameters"),
        (lambda content: content["tam"].update(format_version=99), "format version 99"),
        (lambda content: content.pop("tam"), "not written by train.py"),
        (lambda content: content.update(extra=Path("x")), "holds Python objects"),
    ],
)
def test_an_altered_checkpoint(perplexity, checkpoint, tmp_path, change, words):
    change(content := torch.load(checkpoint))
    torch.save(content, tmp_path / "bad.ckpt")
    assert words in perplexity("--model", tmp_path / "bad.ckpt")


def test_a_different_host(perplexity, checkpoint, tmp_path):
    other = tiny.save(tmp_path / "other", "gpt_neox", seed=1)
    assert "different host" in perplexity("--model", checkpoint, "--host", other)


def test_a_model_folder_without_a_tokenizer(perplexity, tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path / "bare")
    assert "no tokenizer files" in perplexity("--model", tmp_path / "bare")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model.torus.depth 3", "Use one of 1, 2, 4"),
        ("--model.torus.depth 0", "depth must be a whole number"),
        ("--model.layers 0,5", "model.layers: layer 5 is out of range"),
        ('--model.per_layer {"1":{"deep":2}}', "not 'deep'"),
        ("--model.transfer_steps 0 --model.lm_steps 0", "both 0"),
        ("--trainer.precision bf16-true", "float32"),
        ("--trainer.strategy dpp", "invalid strategy name"),
        ("--ckpt_path last", "last.ckpt does not exist"),
        ("--trainer.accumulate_grad_batches 0", "accumulate_grad_batches must be"),
        ("--trainer.max_steps 0", "max_steps must be"),
        ("--trainer.most_steps 3", "most_steps"),
        ("--data.seq_len 100000000", "over the limit"),
        ("--config none.yaml", "none.yaml does not exist"),
    ],
)
def test_wrong_training_flags(no_weights, fit, flags, words):
    assert words in fit(*flags.split())


def test_resuming_with_other_settings_damages_nothing(fit, checkpoint, tmp_path):
    shutil.copy(checkpoint, tmp_path)
    message = fit("--ckpt_path", "last", "--model.torus.lambda_distance", "0.5")
    assert "layers.0.lambda_distance is 0.1, not 0.5" in message
    assert (tmp_path / "last.ckpt").read_bytes() == Path(checkpoint).read_bytes()


@pytest.mark.parametrize(
    ("content", "words"),
    [("a: [1\nb", "line 2: not valid YAML"), ("a: 1\na: 2", "'a' is set twice"), ("", "must hold")],
)
def test_a_malformed_config(refusal, tmp_path, content, words):
    (tmp_path / "a.yaml").write_text(content)
    assert words in refusal(train, "fit", "--config", tmp_path / "a.yaml")


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("#" * 2**21, "limit of 1 MiB"),
        ("a: " + "[" * 40 + "]" * 40, "limit of 32 levels"),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        ("a: &a [*a]", "limit of 32 levels"),
        (ALIASES, "limit of 100,000 values"),
        ("model: a.yaml", "names itself"),
    ],
    ids=["size", "nesting", "recursion", "circle", "aliases", "inclusion"],
)
def test_a_config_past_a_limit(refusal, tmp_path, content, words):
    (tmp_path / "a.yaml").write_text(content)
    assert words in refusal(train, "fit", "--config", tmp_path / "a.yaml")


@pytest.mark.parametrize("depth", [40, 10**5])
def test_a_plan_or_a_result_nested_past_the_limit(perplexity, refusal, tmp_path, depth):
    (tmp_path / "mmlu.json").write_text("[" * depth + "]" * depth)
    assert "limit of 32 levels" in perplexity("--surgery", tmp_path / "mmlu.json")
    assert "limit of 32 levels" in refusal(evaluate, "report", tmp_path)


def test_a_config_saved_on_windows_is_not_a_mistake(tmp_path, host, text):
    path = Path(runs.config(tmp_path, host, text))
    path.write_text(path.read_text().replace("0.001", "1e-4"), encoding="utf-16", newline="\r\n")
    assert runs.fit(path, "--trainer.max_steps=1").model.phases[1].peak_lr == 1e-4


@pytest.mark.parametrize("typed", [1, "0, 1"])
def test_layers_in_a_config_must_be_a_list(tmp_path, host, text, refusal, typed):
    message = refusal(train, "fit", "-c", runs.config(tmp_path, host, text, {"layers": typed}))
    assert ('"layers"' in message, "list" in message) == (True, True)


def test_the_scripts_print_no_traceback():
    process = runs.python("evaluate.py", "perplexty")
    assert (process.returncode, process.stderr) == (
        2,
        "error: There is no task 'perplexty'. Did you mean perplexity?\n",
    )
