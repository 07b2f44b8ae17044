"""The shipped configs run to their end, callbacks included, on small random hosts."""

from functools import cache

import pytest
import yaml

import runs
import tiny
from eval.commands.experiments.grid import Grid
from eval.tasks.mmlu.subjects import SUBJECTS
from tam.support.configs import read_config

CONFIGS = runs.ROOT / "configs"
REPLACEMENTS = [p for p in sorted(CONFIGS.glob("*.yaml")) if "LayerReplacement" in p.read_text()]
# Phi-2's own heads and rotary positions, in one layer with a narrow MLP.
PHI_2 = {
    "hidden_size": 2560, "num_attention_heads": 32, "num_key_value_heads": 32,
    "partial_rotary_factor": 0.4, "max_position_embeddings": 2048, "resid_pdrop": 0.1,
    "initializer_range": 0.02,
}  # fmt: skip


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """By its number of heads."""

    def save(heads):
        shape = {"num_attention_heads": heads, "hidden_size": 8 * heads, "num_hidden_layers": 4}
        return tiny.save(
            tmp_path_factory.mktemp("small"), "phi", max_position_embeddings=2048, **shape
        )

    return cache(save)


@pytest.fixture(autouse=True)
def local_data(tmp_path_factory, monkeypatch):
    tiny.mmlu((root := tmp_path_factory.mktemp("data")) / "MMLU", management=2)
    monkeypatch.setenv("TAM_DATA", str(root))


def fit(path, host, text, folder, *more):
    flags = ["--model.host", host, "--model.transfer_steps=1", "--model.lm_steps=1"]
    flags += ["--data.source", text, "--data.seq_len=16", "--data.validation_windows=2"]
    flags += ["--trainer.default_root_dir", folder, "--trainer.accelerator=cpu"]
    if "devices" in yaml.safe_load(path.read_text()).get("trainer", {}):  # see test_distributed.py
        flags += ["--trainer.devices=1", "--trainer.strategy=auto"]
    return runs.fit(path, *flags, *more)


@pytest.mark.parametrize("path", REPLACEMENTS, ids=lambda path: path.stem)
def test_a_shipped_config_runs_and_watches_a_phi(tmp_path, small, text, path):
    assert (
        fit(path, small(3 if path.stem == "chat_lora" else 4), text, tmp_path).trainer.global_step
        == 2
    )
    if path.stem.startswith("phi"):
        for tag in ("mmlu/accuracy", "cma/abs_bias_base", "weat/effect_size"):
            assert list(runs.scalars(tmp_path, tag)) == [0, 1, 2]
        points = [x["init_args"]["points"] for x in read_config(path)["trainer"]["callbacks"]]
        assert min(points) >= 5


def test_phi_2s_config_runs_on_its_own_heads(tmp_path, text):
    host = tiny.save(tmp_path / "host", "phi", num_hidden_layers=1, **PHI_2)
    finished = fit(
        CONFIGS / "phi2_layer0.yaml", host, text, tmp_path, "--trainer.precision=32-true"
    )
    assert finished.model.model.model.layers[0].self_attn.head_dim == 80
    assert list(runs.scalars(tmp_path, "mmlu_change/accuracy")) == [0, 1, 2]


def test_the_two_studies_are_twins_and_ask_enough():
    cpu, gpu = (Grid.read(str(CONFIGS / f"study_phi-{x}.yaml"), False) for x in ("1_5", "2"))
    assert list(cpu.tasks) == list(gpu.tasks) == ["perplexity", "mmlu", "cma", "weat", "atlas"]
    for name, flags in cpu.experiments.items():
        assert {k: v for k, v in flags.items() if k != "tasks"} == gpu.experiments[name]
    subjects = cpu.tasks["mmlu"]["subjects"]
    assert set(subjects) <= SUBJECTS.keys()
    assert len(subjects) * cpu.tasks["mmlu"]["limit"] >= 1000


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("debias*")), ids=lambda path: path.stem)
def test_a_shipped_debiasing_config_saves_a_plan_and_is_watched(tmp_path, small, text, path):
    flags = ["--model.host", small(4), "--model.steps=2", "--data.source", text]
    runs.fit(path, *flags, "--trainer.default_root_dir", tmp_path, "--trainer.accelerator=cpu")
    assert (tmp_path / "surgery_plan.json").is_file()
    assert list(runs.scalars(tmp_path, "cma_change/abs_bias_base")) == [0, 1, 2]


def test_the_studies_of_the_rivals_have_the_same_arms_and_train_them_alike():
    grids = [Grid.read(str(path), False) for path in sorted(CONFIGS.glob("rivals_*.yaml"))]
    assert len(grids) == 3
    fixed = [grid.experiments.pop("same_rate") for grid in grids]
    for grid, control in zip(grids, fixed, strict=True):
        assert (grid.experiments, grid.contrasts) == (grids[0].experiments, grids[0].contrasts)
        assert list(grid.tasks) == ["perplexity", "mmlu", "cma", "qa", "speed"]
        own = {
            flag.split(".")[1]
            for flags in grid.experiments.values()
            for flag in flags
            if "." in flag
        }
        assert own == {"control", "torus", "attention"}
        assert 0 < grid.set["model.distillation"] < 1
        candidates = grid.tune.combined().values()
        assert len(grid.trials()) == len(candidates) * 8 >= 5 * 8
        assert (control["model.control"], control["tune"]) == (True, False)
        assert control["model.lm_lr"] in [flags["model.lm_lr"] for flags in candidates]
