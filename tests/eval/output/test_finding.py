"""`check` and `compare` say their finding first, and `compare` fits a screen."""

import pytest

import runs
import tiny
from eval.core.paired import Change, Difference
from eval.output.report.finding import Against, Comparison
from eval.output.verdicts import Line


def lines(*verdicts):
    found = Difference(9, 0.5, 0.1, 0.9, 0.01, None, "paired t")
    return [Line.of(f"m{i}", Change(1, 1.5, found, False, x)) for i, x in enumerate(verdicts)]


@pytest.mark.parametrize(
    ("own", "words"),
    [
        (
            lines("better", "unclear", "worse"),
            "b is worse in m2 (+0.5); better in m0 (+0.5). 1 more measure is unclear.",
        ),
        (lines(*["worse"] * 5), "b is worse in m0 (+0.5), m1 (+0.5), m2 (+0.5) and 2 more."),
        (
            [*lines("unclear", "unclear"), Line("MMLU", "not run", "No data.")],
            "b shows no clear difference in any of 2 measures. 1 measure is not run.",
        ),
        ([Line("MMLU", "worse", "The model failed.")], "b is worse in MMLU (it failed)."),
    ],
)
def test_the_finding_names_harm_first_and_counts_the_rest(own, words):
    assert Against("b", "a", own).sentence() == f"Against a, {words}"


def test_a_short_table_leaves_out_what_is_unclear_and_says_so():
    comparison = Comparison([Against("b", "a", lines("unclear", "better", "better", "worse"))])
    table = comparison.table("", most=2)
    assert ([row[0] for row in table.rows], table.note) == (["m1", "m3"], "These are 2 of 4 lines.")


@pytest.mark.filterwarnings("ignore:.*can read safely")
def test_compare_fits_a_screen_and_keeps_the_details_in_its_page(
    tmp_path, host, checkpoint, settings_by_task, capsys
):
    for task in ("qa", "mmlu", "perplexity", "weat", "cma"):
        flags = [f"--{name}={value}" for name, value in settings_by_task[task].items()]
        for name, model in (("a", host), ("b", checkpoint)):
            runs.evaluate(task, tmp_path / name, "--model", model, *flags)
    capsys.readouterr()
    saved = runs.evaluate("compare", tmp_path, tmp_path / "a", tmp_path / "b")
    printed, page = capsys.readouterr().out.splitlines(), (tmp_path / "compare.html").read_text()
    assert printed[0] == saved["finding"][0]
    assert printed[0].startswith("Against a, b ")
    assert len(printed) <= 24
    assert page.index("Against a, b ") < page.index("<table>") < page.index("Shared mistakes")


def test_check_says_its_finding_before_its_table(tmp_path, checkpoint, text, capsys):
    flags = ["--model", checkpoint, "--tasks=perplexity", "--data", text, "--size=tiny"]
    (finding,) = runs.evaluate("check", tmp_path, *flags)["finding"]
    printed, page = capsys.readouterr().out, (tmp_path / "check.html").read_text()
    assert finding.startswith("Against its host, the model ")
    assert printed.index(finding) < printed.index("verdict")
    assert page.index(finding) < page.index("<table>")


def test_check_names_a_baseline_that_it_was_given(tmp_path, host, checkpoint, text):
    flags = ["--model", host, "--host", checkpoint, "--tasks=perplexity", "--data", text]
    (finding,) = runs.evaluate("check", tmp_path, *flags, "--size=tiny")["finding"]
    assert finding.startswith(f"Against {checkpoint}, the model ")
    assert "its host" not in (tmp_path / "check.html").read_text()


def test_models_with_other_tokenizers_are_shown_by_bits_per_byte(tmp_path, host, text, capsys):
    tiny.bos_tokenizer().save_pretrained(other := tiny.save(tmp_path / "other"))
    for name, model in (("a", host), ("b", other)):
        runs.evaluate("perplexity", tmp_path / name, "--model", model, "--data", text, "--limit=2")
    capsys.readouterr()
    runs.evaluate("compare", tmp_path, tmp_path / "a", tmp_path / "b")
    printed = capsys.readouterr().out
    assert "b has another tokenizer" in printed
    assert printed.count("bits_per_byte") == 2  # the advice, and its row
