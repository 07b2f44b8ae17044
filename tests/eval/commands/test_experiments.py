import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import runs
from eval import cli
from eval.commands.experiments.grid import Grid
from eval.core.results import Saved
from eval.output.report import estimates
from eval.output.report.measures import measures_of
from eval.output.report.study import Study, read_studies
from eval.output.report.verdict import opening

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


def toy_verdict(vocab_size):
    def saved(loss, **layer):
        document = {
            "task": "synthetic",
            "model": {"layers": {"0": layer} if layer else {}},
            "metrics": {"loss": loss, "perplexity": math.exp(loss)},
            "settings": {"vocab_size": vocab_size},
            "n": 3,
            "details": {},
            "data_digest": "",
        }
        result = Saved(Path(), document)
        result.samples = [{"id": i, "nll": loss + loss * i / 1e3, "tokens": 1} for i in (-1, 0, 1)]
        return result

    line = {"depth": 1, "lambda_distance": 0, "wrap": False}
    study = Study("Toy", contrasts={"Depth": ["deep", "shallow"]}, untrained={"ring"})
    for name, result in {
        "untouched": saved(3.0),
        "control": saved(2.0, **line),
        "window": saved(1.0, **line, window_size=4),
        "deep": saved(1.0, depth=4),
        "shallow": saved(2.5, depth=2),
        "ring": saved(3.0, depth=1),  # far worse than the control, but it had no training
    }.items():
        study.add("text", name, 0, result)
    return opening([(study, list(measures_of(study)))])


def test_a_run_that_is_worse_than_guessing_wins_nothing():
    _, summary, _, lines, _, parts, _ = toy_verdict(vocab_size=2)
    assert summary.items == [
        "Toy: toroidal attention beats its control in no test. It gains nothing in text perplexity."
    ]
    assert lines.items == ["Toy, text perplexity: 3 of 3 no better than guessing."]
    assert parts.items == ["Toy. Depth (deep against shallow): no clear difference."]


def test_the_verdict_counts_every_torus_against_the_run_with_as_much_training():
    _, summary, title, wins, _, parts, _ = toy_verdict(vocab_size=100)
    assert summary.items[0].endswith("(1 of 3 settings). The largest gain is from: depth.")
    assert title.text == "Where toroidal attention beats its control"
    assert wins.items == [
        "Toy, text perplexity: 1 of 3 better: deep (-63.2%); 1 of 3 worse: shallow (+64.9%); "
        "1 of 3 not clearly different. With no torus, window (-63.2%) won too."
    ]
    assert parts.items == ["Toy. Depth (deep against shallow): better on text perplexity (-77.7%)."]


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


def test_plain_result_folders_are_set_against_their_own_host(tmp_path, hosts, checkpoint, text):
    for name, model in (("a", hosts("llama")), ("b", hosts("gpt_neox")), ("c", checkpoint)):
        runs.evaluate("perplexity", tmp_path / name, "--model", model, "--data", text, "--limit", 3)
    cli.main(["report", str(tmp_path)])
    assert "the untouched model (there is no control)" in (tmp_path / "report.md").read_text()
    assert read_studies(tmp_path)[0].experiments == ["a", "untouched", "c"]
