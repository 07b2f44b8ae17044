import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest
import yaml
from filelock import FileLock

import runs
import tiny
from eval import cli
from eval.commands.experiments import runner
from eval.commands.experiments.grid import Grid

CONTROL = {"model.torus.depth": 1, "model.torus.lambda_distance": 0, "model.torus.wrap": False}


@pytest.fixture(scope="module")
def grid(tmp_path_factory, host, text):
    def write(**changes):
        folder = tmp_path_factory.mktemp("grid")
        runs.config(folder, host, text)
        content = {
            "base": "config.yaml",
            "seeds": [0, 1],
            "load": {"device": "cpu"},
            "tasks": {
                "text": {"task": "perplexity", "data": text, "limit": 6},
                "weat": {"limit": 2},
            },
            "experiments": {
                "untouched": {"train": False},
                "control": CONTROL | {"model.transfer_steps": 0},
                "torus": {},
            },
            "contrasts": {"The torus": ["torus", "control"]},
        }
        (path := folder / "grid.yaml").write_text(
            yaml.safe_dump(content | changes, sort_keys=False)
        )
        return path

    return write


@pytest.fixture(scope="module")
def finished(grid, tmp_path_factory):
    runs.evaluate(
        "experiments", out := tmp_path_factory.mktemp("finished"), "--config", config := grid()
    )
    return config, out


def test_a_killed_grid_repeats_no_finished_run_and_gives_the_same_table(finished, tmp_path):
    config, whole = finished
    command = [sys.executable, "evaluate.py", "experiments", "--config", config, "--out", tmp_path]
    with subprocess.Popen(command, cwd=runs.ROOT, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "control/seed_1/last.ckpt").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "control/seed_0").rglob("*")}
    assert not (tmp_path / "torus").exists()
    runs.evaluate("experiments", tmp_path, "--config", config)
    assert done == {
        path: path.stat().st_mtime_ns for path in (tmp_path / "control/seed_0").rglob("*")
    }
    assert (tmp_path / "experiments.csv").read_text() == (whole / "experiments.csv").read_text()


def test_a_failure_spares_the_other_runs_and_changed_settings_run_again(
    grid, finished, tmp_path, refusal, monkeypatch
):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    out = shutil.copytree(finished[1], tmp_path / "out")
    experiments = {"diverges": {"model.transfer_lr": 1e30}, "torus": {"model.torus.depth": 4}}
    config = grid(seeds=[0], experiments=experiments, contrasts={})
    assert "1 runs failed" in refusal(
        cli.main, "experiments", "--config", config, "--out", out, "--wandb=tam"
    )
    failed, fine = json.loads((out / "experiments.json").read_text())["runs"]
    assert (failed["status"], fine["status"]) == ("failed", "finished")
    assert "Lower the learning rate" in failed["error"]
    assert (
        json.loads((out / "torus/seed_0/text/perplexity.json").read_text())["model"]["layers"]["0"][
            "depth"
        ]
        == 4
    )
    assert (out / "torus/earlier/1/seed_0/last.ckpt").exists()
    assert len(list(out.glob("wandb/offline-run-*"))) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"experiments": {"torus": {}, "control": {"model.torus.depth": 3}}},
            "experiment control: depth 3",
        ),
        ({"tasks": {"mmlu": {"data": "none"}}}, "task mmlu: --data none does not exist"),
        ({"experiments": {"../up": {}}}, "names a folder"),
        ({"contrasts": {"x": ["torus", "none"]}}, "must name two experiments"),
        ({"experiments": {"torus": {"tasks": ["mmlu"]}}, "contrasts": {}}, "a task of torus"),
        ({"sedes": [1]}, "not 'sedes'"),
        ({"seeds": 3}, 'grid.yaml: Parser key "seeds"'),
        ({"tasks": {"weat": 3}}, 'grid.yaml: Parser key "tasks"'),
        ({"set": None}, "grid.yaml: the section `set` is empty"),
        ({"tune": {"candidates": {"a": {}}}}, "at least two candidates"),
        ({"tune": {"candidates": [{"a": {}, "b": {}}, {"c": {}}]}}, "in each group"),
        ({"tune": {"candidates": [{"a": {}, "b": {}}] * 9}}, "512 candidates, and the limit"),
        ({"tune": {"candidates": [{"a": {}, "b": {"model.lm_lr": 1}}] * 2}}, "Two groups"),
        ({"tune": {"candidates": [{"a": {}, "b": {}}, {"c": {}, "../d": {}}]}}, "names a folder"),
        ({"tune": {"rates": {}}}, "rates"),
        ({"experiments": {"torus": {"tune": "never"}}, "contrasts": {}}, "true or false"),
        ({"tune": {"candidates": {"a": {}, "b": {"model.lm_lr": -1}}}}, "with candidate b"),
        (
            {"tune": {"candidates": {"a": {}, "b": {"model.transfer_steps": 1}}}},
            "control sets model.transfer_steps, which tune chooses",
        ),
    ],
)
def test_the_whole_grid_is_checked_before_anything_runs(grid, tmp_path, refusal, changes, words):
    assert words in refusal(
        cli.main, "experiments", "--config", grid(**changes), "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "edited", ["nothing", "training text", "scored text", "host", "nested config"]
)
def test_results_are_reused_only_while_what_the_settings_name_is_the_same(tmp_path, host, edited):
    texts = {name: tmp_path / f"{name}.txt" for name in ("training text", "scored text")}
    for path in texts.values():
        path.write_text(tiny.prose(300))
    (nested := tmp_path / "torus.yaml").write_text("depth: 2")
    moved = shutil.copytree(host, tmp_path / "host")
    base = runs.config(tmp_path, str(moved), str(texts["training text"]), {"torus": "torus.yaml"})
    tasks = {"perplexity": {"data": str(texts["scored text"])}}
    grid = Grid(base=base, experiments={"torus": {}}, tasks=tasks)

    def digests():
        (run,) = runner._checked(grid.runs(), tmp_path / "out")
        return run.digest, run.task_digest("perplexity")

    before = digests()
    if edited in texts:
        texts[edited].write_text(tiny.prose(300, seed=1))
    elif edited == "host":
        tiny.edit(moved, layer_norm_eps=0.1)
    else:
        nested.write_text("depth: 4" if edited == "nested config" else "depth: 2  # the same")
    trains, scores = (now != then for now, then in zip(digests(), before, strict=True))
    assert (trains, scores) == (edited not in ("nothing", "scored text"), edited == "scored text")


@pytest.mark.parametrize("is_reached", [True, False])
def test_results_are_not_reused_after_the_text_on_the_hub_has_changed(
    tmp_path, host, text, monkeypatch, is_reached
):
    base = runs.config(tmp_path, host, "someone/text")
    grid = Grid(base=base, experiments={"torus": {}}, tasks={"perplexity": {"data": text}})

    def digest(version):
        rows = [{"text": "The ring"}, {"text": "a" if is_reached else version}]
        monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: {"train": rows})
        info = mock.Mock(
            return_value=mock.Mock(sha=version), side_effect=None if is_reached else OSError
        )
        monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", info)
        return runner._checked(grid.runs(), tmp_path / "out")[0].digest

    assert digest("one") == digest("one") != digest("two")


@pytest.mark.parametrize("why", ["fresh", "other code"])
def test_a_finished_run_is_set_aside_and_repeated(finished, tmp_path, capsys, why):
    config, out = finished[0], shutil.copytree(finished[1], tmp_path / "out")
    if why == "other code":
        run = runner._checked(Grid.read(str(config), False).runs(), out)[0]
        path, old = out / run.folder / "run.json", replace(run, code="before an edit")
        tiny.edit(path.parent, path.name, digest=old.digest, code=old.code)
        assert not old.pending_tasks(path.parent)
    flags = ["--config", config, "--only", "untouched", *["--fresh"] * (why == "fresh")]
    summary = runs.evaluate("experiments", out, *flags)
    assert {run["status"] for run in summary["runs"]} == {"finished"}
    assert ("has changed since 1 of them ran" in capsys.readouterr().out) == (why != "fresh")
    assert [path.parent.name for path in out.glob("*/earlier")] == ["untouched"]
    for folder in ("untouched/earlier/1/untrained", "untouched/untrained"):
        result = json.loads((out / folder / "text/perplexity.json").read_text())
        assert result["timing"]["examples_reused"] == 0
        assert result["environment"]["command"].startswith("evaluate.py experiments --config")


def test_an_experiment_that_another_grid_is_running_is_refused(grid, tmp_path, refusal):
    with FileLock(tmp_path / ".torus.lock"):
        flags = ["--config", grid(), "--out", tmp_path]
        assert "Another grid is running torus" in refusal(cli.main, "experiments", *flags)


def test_quick_scales_windows_and_the_period():
    full, quick = (
        {
            run.experiment: run.flags
            for run in Grid.read(str(runs.ROOT / "configs/experiments.yaml"), q).runs()
        }
        for q in (False, True)
    )
    assert len(full) == len(quick) >= 15
    assert [
        (g["window_256"]["model.torus.window_size"], g["depth_4"]["model.torus.period"])
        for g in (full, quick)
    ] == [(256, 2048), (8, 64)]


def test_an_experiment_may_run_only_some_tasks(grid):
    path = grid(experiments={"a": {"tasks": ["weat"]}, "b": {}}, seeds=[0], contrasts={})
    a, b = Grid.read(str(path), quick=False).runs()
    assert (list(a.tasks), list(b.tasks), a.flags) == (["weat"], ["text", "weat"], {})


def test_flags_reach_a_run_as_written_so_that_its_digest_holds(grid):
    flags = {"model.lm_lr": "1e-4", "model.layers": "[0]", "model.torus.window_size": None}
    path = grid(title=2024, set=flags, load=flags, tasks={"weat": flags})
    run = Grid.read(str(path), quick=False).runs()[-1]
    assert run.flags == run.model == flags
    assert run.tasks == {"weat": {"task": "weat", **flags}}


RATES = {"none": {"model.lm_lr": 0}, "fit": {"model.lm_lr": 1e-2}, "wild": {"model.lm_lr": 3}}


def test_each_experiment_gets_the_candidate_that_did_best_on_held_out_text(grid, tmp_path, capsys):
    experiments = {"untouched": {"train": False}, "torus": {}, "waits": {}}
    tune = {"candidates": RATES, "set": {"model.transfer_steps": 0}}
    tasks = {"weat": {"limit": 2}}
    config = grid(experiments=experiments, tune=tune, tasks=tasks, contrasts={})
    flags = ["--config", config, "--only", "torus"]
    summary = runs.evaluate("experiments", tmp_path, *flags)

    trials = summary["tuning"].pop("torus")
    assert not summary["tuning"]
    for name, trial in trials.items():
        losses = runs.scalars(tmp_path / f"torus/trial_{name}", "val/loss")
        assert (max(losses), losses[3]) == (3, pytest.approx(trial["objective"]))
        assert trial["chosen"] == (name == "fit")
    assert not list(tmp_path.glob("torus/trial_*/*.ckpt"))
    assert [run["status"] for run in summary["runs"][1:]] == ["finished"] * 2 + ["pending"] * 2
    for seed in (0, 1):
        saved = tmp_path / f"torus/seed_{seed}/tensorboard/version_0/config.yaml"
        model = yaml.safe_load(saved.read_text())["model"]["init_args"]
        assert (model["lm_lr"], model["transfer_steps"]) == (1e-2, 3)
    assert "fit: model.lm" in (tmp_path / "report.md").read_text()

    capsys.readouterr()
    runs.evaluate("experiments", tmp_path, *flags)
    assert "5 runs are valid, and 5 of them finished" in (printed := capsys.readouterr().out)
    assert "started" not in printed


def test_the_report_names_a_run_that_was_tuned_to_another_rate_than_its_control(finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")

    def report(**rates):
        tuning = {
            name: {"a": {"flags": {"model.lm_lr": rate}, "objective": 1.0, "chosen": True}}
            for name, rate in rates.items()
        }
        tiny.edit(out, "experiments.json", tuning=tuning)
        cli.main(["report", str(out)])
        return (out / "report.md").read_text()

    assert "Tuning gave torus another" in report(control=1e-4, torus=1e-3)
    assert "Tuning gave" not in report(control=1e-3, torus=1e-3)


def test_an_experiment_may_keep_its_own_rate(grid):
    experiments = {"torus": {}, "fixed": {"tune": False, "model.lm_lr": 0.5}}
    path = grid(experiments=experiments, tune={"candidates": RATES}, seeds=[0], contrasts={})
    read = Grid.read(str(path), quick=False)
    assert {trial.experiment for trial in read.trials()} == {"torus"}
    assert [(run.undecided, run.flags) for run in read.runs()] == [
        (True, {}),
        (False, {"model.lm_lr": 0.5}),
    ]


def test_groups_of_candidates_are_tried_in_every_combination(grid):
    first = {"a": {"model.transfer_lr": "1e-4"}, "b": {"model.transfer_lr": "1e-3"}}
    second = {"c": {"model.lm_lr": 1}, "d": {}}
    path = grid(experiments={"torus": {}}, tune={"candidates": [first, second]}, contrasts={})
    assert {str(x.folder): x.flags for x in Grid.read(str(path), quick=False).trials()} == {
        "torus/trial_a+c": {"model.transfer_lr": "1e-4", "model.lm_lr": 1},
        "torus/trial_a+d": {"model.transfer_lr": "1e-4"},
        "torus/trial_b+c": {"model.transfer_lr": "1e-3", "model.lm_lr": 1},
        "torus/trial_b+d": {"model.transfer_lr": "1e-3"},
    }


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"model.lm_lr": 1e30}, "1 runs failed: torus/trial_b"),
        ({"data.validation_windows": 2}, "scores do not compare"),
    ],
)
def test_no_run_starts_unless_all_its_trials_compare(grid, tmp_path, refusal, other, words):
    tune = {"candidates": {"a": {}, "b": other}}
    config = grid(experiments={"torus": {}}, tune=tune, contrasts={})
    assert words in refusal(cli.main, "experiments", "--config", config, "--out", tmp_path)
    assert not list(tmp_path.glob("torus/seed_*"))


def test_the_layers_of_every_experiment_do_not_convert_the_untouched_model(grid):
    experiments = {"untouched": {"train": False}, "swapped": {"train": False}}
    path = grid(set={"model.layers": [0]}, experiments=experiments, contrasts={})
    untouched, swapped = Grid.read(str(path), quick=False).runs()
    assert (untouched.flags, swapped.flags) == ({}, {"model.layers": [0]})
