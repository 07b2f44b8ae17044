import pytest

from eval.core import statistics
from eval.core.results import Saved
from eval.output.curves import levels
from eval.tasks.longcontext.longbench import LongBench
from eval.tasks.longcontext.recall import Recall
from eval.tasks.mmlu.evaluator import MMLU
from eval.tasks.qa.evaluator import QA


@pytest.mark.parametrize(
    ("task", "name", "best"),
    [(QA, "f1", 100), (MMLU, "accuracy", 1), (Recall, "facts_exact", 1), (LongBench, "trec", 100)],
)
def test_an_interval_stays_within_the_scores_that_can_be(task, name, best):
    def interval(values):
        document = {"task": task.task, "metrics": statistics.mean(name, values), "n": len(values)}
        scalars = levels(task(), "run", Saved.in_memory(document, []))
        return [scalars[f"~run_intervals/{name}_{end}"] / best for end in ("low", "high")]

    # Clopper and Pearson's intervals, from their table.
    assert interval([best] + [0] * 9) == pytest.approx([0.0025, 0.4450], abs=1e-4)
    assert interval([0] + [best] * 9) == pytest.approx([0.5550, 0.9975], abs=1e-4)
    assert interval([0] * 10) == pytest.approx([0, 0.3085], abs=1e-4)
    assert interval([best] * 10) == pytest.approx([0.6915, 1], abs=1e-4)
