"""The synthetic lookups."""

import numpy as np
import pytest

import runs
from tam import TamError
from tam.data.lookup import HOPS, Lookup
from tam.data.windows import unmarked


@pytest.mark.parametrize("kind", HOPS)
@pytest.mark.parametrize("split", ["train", "test"])
def test_every_answer_follows_from_the_facts_and_nothing_else_is_learned(kind, split):
    lookup, hops = Lookup(kind, 200, seed=0), HOPS[kind]
    size, chains = lookup.symbols, lookup.chains(38)
    (tokens,), (learned,), _ = unmarked(lookup.sequence(split, 3, 38)[None])
    asked = np.flatnonzero(learned)
    pairs = (divmod(fact - (hops + 1) * size, size) for fact in tokens[: asked[0]])
    facts = {key: (key // size + 1) * size + value for key, value in pairs}
    assert len(facts) == hops * chains
    assert tokens.max() < lookup.tokens_for(size) <= 200 < lookup.tokens_for(size + 1)
    if split == "test":
        assert len(set(tokens[asked])) == len(asked) == chains
    else:
        assert len(asked) == 2 * chains
    for position in asked:
        reached = tokens[position]
        for _ in range(hops):
            reached = facts[reached]
        assert tokens[position + 1] == reached


def test_splits_have_their_own_facts():
    lookup = Lookup("multikey", 200, seed=0)
    assert not np.array_equal(*(lookup.sequence(split, 3, 38)[:7] for split in ("train", "test")))


def test_a_vocabulary_too_small_for_the_length_is_refused():
    with pytest.raises(TamError, match="vocab_size of at least 80, not 8"):
        Lookup("multikey", 8, 0).sequence("train", 0, 40)


def test_the_evaluator_scores_what_training_scores(tmp_path):
    flags = [
        "--trainer.default_root_dir",
        tmp_path,
        "--trainer.accelerator=cpu",
        "--model.steps=40",
    ]
    flags += ["--data.kind=multikey", "--data.seq_len=19", "--data.validation_windows=16"]
    finished = runs.fit(runs.ROOT / "configs/periodic.yaml", *flags)
    (tested,) = finished.trainer.test(finished.model, datamodule=finished.datamodule, verbose=False)
    scoring = ["--model", tmp_path / "last.ckpt", "--kind=multikey", "--sequences=16"]
    metrics = runs.evaluate("synthetic", tmp_path, *scoring)["metrics"]
    assert (metrics["tokens"], metrics["loss"]) == pytest.approx((64, tested["test/loss"]), 1e-5)
    assert 1 / 16 < metrics["accuracy"] < 1
