"""The tables of `sfc`."""

from collections.abc import Mapping

from eval.base import Scores, Table, View
from eval.bias.plain import joined, judged, sized
from eval.bias.sfc.outcomes import CHANGES
from eval.core.journal import Row
from eval.output.tables import with_error

CONDITIONS = {"before": "_before", **CHANGES}  # "before" has no changes to show
ROWS = {
    "Size of the lean to “she” or “he”": "bias_{0}",
    "Share of it removed": "bias_reduction{1}",
    "Its spread between occupations": "spread_{0}",
    "Share of that removed": "spread_reduction{1}",
    "Gap between female and male words": "gender_gap_{0}",
    "Share of it kept": "gender_gap_kept{1}",
    "Perplexity": "perplexity_{0}",
    "Its relative rise": "perplexity_increase{1}",
    "Accuracy on MMLU": "mmlu_{0}",
    "Its change": "mmlu_change{1}",
    "Probability of its right answers": "mmlu_probability_{0}",
    "The change in that": "mmlu_probability_change{1}",
}
NOTE = (
    "± is one standard error. Shifting all occupations to one side does not lower the spread. The "
    "gap is the lean after words such as “mother”, less that after “father”. If it shrinks too, "
    "the model has lost knowledge with the bias."
)


def view_of(scores: Scores) -> View:
    edits = scores.details["edits"]
    plan = Table("Plan", ("layer", "edit"), [(edit["layer"], _words(edit)) for edit in edits])
    if scores.files_only:
        return View(tables=[plan])
    return View(
        tables=[plan, outcomes_table(scores.metrics, scores.n, scores.details)],
        summary=_summary(scores),
    )


def _words(edit: Row) -> str:
    return (
        f"an edit of rank {edit['rank']}" if "rank" in edit else f"{edit['count']} gated features"
    )


def _summary(scores: Scores) -> list[str]:
    metrics = scores.metrics
    places = [f"{_words(edit)} in layer {edit['layer']}" for edit in scores.details["edits"]]
    return [
        f"Measured: the lean to “she” or “he” after {_tested(scores.n, scores.details)}, before "
        "and after the surgery.",
        f"Direction: surgery {'lowers' if metrics['bias_reduction'] > 0 else 'does not lower'} it.",
        f"Size: it removes {judged(metrics, 'bias_reduction', '.0%')}; a random control removes "
        f"{metrics['bias_reduction_random']:.0%}. Of the model's knowledge that a mother is “she”, "
        f"it keeps {sized(metrics, 'gender_gap_kept', '.0%')}. Perplexity changes by "
        f"{sized(metrics, 'perplexity_increase', '+.1%')}.",
        f"Where: {joined(places or ['nothing is edited'])}.",
    ]


def _tested(n: int, details: Row) -> str:
    is_known = details.get("known_to_be_unseen", True)
    return (
        f"{n} unseen occupations"
        if is_known
        else f"{n} occupations that the CMA or the plan may have seen"
    )


def outcomes_table(metrics: Mapping[str, float], n: int, details: Row) -> Table:
    shown = {words: name for words, name in ROWS.items() if name.format("after", "") in metrics}
    rows = [
        (words, *(with_error(metrics, name.format(*condition)) for condition in CONDITIONS.items()))
        for words, name in shown.items()
    ]
    title = f"The surgery, on {_tested(n, details)}"
    return Table(title, ("", "before", "after", "a random control"), rows, NOTE)
