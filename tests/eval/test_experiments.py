import json
import shutil
import subprocess
import sys
import time

import pytest
import yaml

import runs
from eval import cli
from eval.experiments.grid import Grid
from eval.report import estimates
from eval.report.study import read_studies

CONTROL = {"model.torus.depth": 1, "model.torus.lambda_distance": 0, "model.torus.wrap": False}


@pytest.fixture(scope="module")
def grid(tmp_path_factory, host, text):
    def write(**changes):
        folder = tmp_path_factory.mktemp("grid")
        runs.config(folder, host, text)
        content = {
            "title": "<script>alert(1)</script> | $x$",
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
        ({"sedes": [1]}, "not 'sedes'"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_runs(grid, tmp_path, refusal, changes, words):
    assert words in refusal(
        cli.main, "experiments", "--config", grid(**changes), "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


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


def test_the_report_stands_alone_and_keeps_text_as_text(finished, tmp_path):
    cli.main(["report", str(finished[1]), "--out", str(tmp_path)])
    page, markdown = ((tmp_path / name).read_text() for name in ("report.html", "report.md"))
    assert "<script>" not in page
    assert "\\<script>alert(1)\\</script> \\| $x$" in markdown
    assert (
        page.count("src=")
        == page.count('src="data:image/png')
        == len(list(tmp_path.glob("figures/*")))
        == 2
    )
    for words in (
        "Verdict",
        "against control",
        "against untouched",
        "The torus (torus against control)",
        "Bias",
    ):
        assert words in page


def test_intervals_cover_seeds_as_well_as_examples(finished):
    results = read_studies(finished[1])[0].results["text"]
    both, first = (
        estimates.change(
            *({seed: results[name][seed] for seed in seeds} for name in ("torus", "control")),
            "perplexity",
        )
        for seeds in ((0, 1), (0,))
    )
    assert first.value == pytest.approx(
        results["torus"][0].metrics["perplexity"] / results["control"][0].metrics["perplexity"]
    )
    assert both.high / both.low > first.high / first.low > 1
    verdicts = [
        estimates.verdict(estimates.Estimate(*x), "perplexity")
        for x in ((0.9, 0.8, 0.95), (1.2, 1.1, 1.3), (0.9, 0.7, 1.1))
    ]
    assert verdicts == ["better", "worse", "unclear"]


def test_plain_result_folders_are_reported_too(tmp_path, host, checkpoint, text):
    for name, model in (("a", host), ("b", checkpoint)):
        runs.evaluate("perplexity", tmp_path / name, "--model", model, "--data", text, "--limit", 3)
    cli.main(["report", str(tmp_path)])
    assert "the untouched model (there is no control)" in (tmp_path / "report.md").read_text()
