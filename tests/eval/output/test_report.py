import math
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

import runs
from eval import cli
from eval.base import Table
from eval.core.registry import class_of
from eval.core.results import Saved
from eval.output.report import estimates, formats
from eval.output.report.blocks import Bullets, Commands, Heading, Picture
from eval.output.report.measures import measures_of
from eval.output.report.study import Study, read_studies
from eval.output.report.verdict import opening

LINE = {"depth": 1, "lambda_distance": 0, "wrap": False}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, host, text):
    """The folder of a grid that has run."""
    folder = tmp_path_factory.mktemp("report")
    grid = {
        "title": "<script>alert(1)</script> | $x$",
        "base": runs.config(folder, host, text),
        "seeds": [0, 1],
        "load": {"device": "cpu"},
        "tasks": {"weat": {"limit": 2}, "text": {"task": "perplexity", "data": text, "limit": 6}},
        "experiments": {
            "untouched": {"train": False},
            "control": {"model.transfer_steps": 0}
            | {f"model.torus.{name}": value for name, value in LINE.items()},
            "torus": {},
        },
        "contrasts": {"The torus": ["torus", "control"]},
    }
    (path := folder / "grid.yaml").write_text(yaml.safe_dump(grid, sort_keys=False))
    runs.evaluate("experiments", folder / "out", "--config", path)
    return folder / "out"


def test_the_report_stands_alone_and_keeps_text_as_text(finished, tmp_path):
    cli.main(["report", str(finished), "--out", str(tmp_path)])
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
    assert page.index("<h3>Quality") < page.index("<h3>Bias")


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

    study = Study("Toy", contrasts={"Depth": ["deep", "shallow"]}, untrained={"ring"})
    for name, result in {
        "untouched": saved(3.0),
        "control": saved(2.0, **LINE),
        "window": saved(1.0, **LINE, window_size=4),
        "deep": saved(1.0, depth=4),
        "shallow": saved(2.5, depth=2),
        "ring": saved(3.0, depth=1),  # far worse than the control, but it had no training
    }.items():
        study.add("text", name, 0, result)
    return opening([(study, measures_of(study))])


def test_a_run_that_is_worse_than_guessing_wins_nothing():
    _, summary, _, lines, _, parts, _ = toy_verdict(vocab_size=2)
    assert summary.items == [
        "Toy: toroidal attention beats its baseline in no test. "
        "It gains nothing in perplexity on synthetic sequences (text)."
    ]
    assert lines.items == [
        "Toy, perplexity on synthetic sequences (text): 3 of 3 no better than guessing."
    ]
    assert parts.items == ["Toy. Depth (deep against shallow): no clear difference."]


def test_the_verdict_counts_every_torus_against_the_run_with_as_much_training():
    _, summary, title, wins, _, parts, _ = toy_verdict(vocab_size=100)
    assert summary.items[0].endswith("(1 of 3 settings). The largest gain is from: depth.")
    assert title.text == "Where toroidal attention beats its baseline"
    assert wins.items == [
        "Toy, perplexity on synthetic sequences (text): "
        "1 of 3 better: deep (-63.2%); 1 of 3 worse: shallow (+64.9%); "
        "1 of 3 not clearly different. With no torus, window (-63.2%) won too."
    ]
    assert parts.items == [
        "Toy. Depth (deep against shallow): "
        "better in perplexity on synthetic sequences (text) (-77.7%)."
    ]


def test_intervals_cover_seeds_as_well_as_examples(finished):
    results = read_studies(finished)[0].results["text"]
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
        estimates.verdict(estimates.Estimate(*x), class_of("perplexity").metric("perplexity"))
        for x in ((0.9, 0.8, 0.95), (1.2, 1.1, 1.3), (0.9, 0.7, 1.1))
    ]
    assert verdicts == ["better", "worse", "unclear"]


def test_plain_result_folders_are_set_against_their_own_host(tmp_path, hosts, checkpoint, text):
    for name, model in (("a", hosts("llama")), ("b", hosts("gpt_neox")), ("c", checkpoint)):
        runs.evaluate("perplexity", tmp_path / name, "--model", model, "--data", text, "--limit", 3)
    cli.main(["report", str(tmp_path)])
    assert "the untouched model (there is no control)" in (tmp_path / "report.md").read_text()
    other, host = (Path(hosts(name)).name for name in ("llama", "gpt_neox"))
    named = f"{host}: layers 0, 1 at depth 2, trained 6 steps"
    assert read_studies(tmp_path)[0].experiments == [other, "untouched", named]
    assert (
        "beats the untouched model (there is no control) in" in (tmp_path / "report.md").read_text()
    )


@pytest.mark.parametrize(
    ("model", "is_control"),
    [
        ({"control": True}, True),
        ({"control": True, "lm_steps": 1}, False),
        ({"layers": [], "lora": {"rank": 2}, "lm_steps": 6, "transfer_steps": 0}, False),
    ],
    ids=["equally trained", "trained less", "adapters alone"],
)
def test_only_equally_trained_ordinary_attention_is_called_the_control(
    tmp_path, host, checkpoint, text, model, is_control
):
    runs.fit(runs.config(tmp_path / "run", host, text, model, logger=False))
    for name, path in (("a", checkpoint), ("b", tmp_path / "run/last.ckpt"), ("c", host)):
        flags = ["--model", path, "--data", text, "--limit", 3]
        runs.evaluate("perplexity", tmp_path / "out" / name, *flags)
    (study,) = read_studies(tmp_path / "out")
    baseline = study.baseline_of(study.experiments[0], study.experiments)
    assert (baseline, "control" in study.experiments) == (
        ("control", True) if is_control else ("untouched", False)
    )


@pytest.mark.filterwarnings("ignore:.*can read safely")
def test_recall_is_reported_by_probe_and_length_and_in_pairs(tmp_path, host, text):
    flags = ["--model", host, "--probes", "copy,multikey", "--lengths", "400,600", "--data", text]
    for name, more in (("a", []), ("b", ["--extend", 600])):
        runs.evaluate("recall", tmp_path / name, *flags, "--documents", 2, *more)
    (study,) = read_studies(tmp_path)
    measures = measures_of(study)
    assert len(measures) == 6
    assert "loss on planted facts (multikey) at 600 tokens" in [m.name for m in measures]
    assert all(m.against(study.experiments[1], "untouched").paired for m in measures)


def test_no_block_of_the_page_can_carry_markup():
    text = '"><script>{{ 1 + 1 }}'
    blocks = [Heading(2, text), Bullets([text]), Commands([text]), Picture(text, Figure()), text]
    page = formats.html([*blocks, Table(text, [text], [[text]], text)])
    assert "<script>" not in page
    assert page.count("&#34;&gt;&lt;script&gt;{{ 1 + 1 }}") == 9


def test_a_planned_grid_is_listed_by_its_command(finished, tmp_path):
    planned = str(runs.ROOT / "configs/experiments.yaml")
    cli.main(["report", str(finished), "--out", str(tmp_path), "--planned", planned])
    _, _, section = (tmp_path / "report.md").read_text().partition("## Not run: Phi-2")
    assert f"experiments --config {planned}" in section
