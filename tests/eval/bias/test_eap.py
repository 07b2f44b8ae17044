import csv
import json

import pytest
import torch
from transformers import GPT2Config

import runs
import tiny
from checks import every
from eval import evaluator
from eval.bias.eap.attribution import Batch
from eval.bias.eap.circuits import choose_circuits
from eval.bias.eap.graph import Graph
from eval.bias.eap.prompts import Pair
from eval.bias.words import Continuations
from tam import TamError

WORDS = Continuations.of([[5], [6, 7], [6, 8, 9], [10]])
PAIRS = [
    Pair([1, 2, 3, 4], [1, 9, 3, 4], 1, "a", 0),
    Pair([1, 20, 21, 3, 4, 5], [1, 30, 31, 3, 4, 5], -1, "b", 0),
]
MODELS = {host: lambda host=host: tiny.converted(host, layers=[1]) for host in tiny.HOSTS} | {
    "sequential gpt_neox": lambda: tiny.model("gpt_neox", use_parallel_residual=False),
    "olmo2 with biases": lambda: tiny.model("olmo2", attention_bias=True),
    "phi with qk norm": lambda: tiny.model("phi", qk_layernorm=True, num_key_value_heads=2),
}


@pytest.fixture(params=MODELS)
def batch(request):
    model = MODELS[request.param]()
    with torch.no_grad():
        yield Batch(model, Graph(model.config), PAIRS, WORDS, n_first=2)


def test_edges_are_counted():
    assert Graph(GPT2Config()).edges.sum() == 32_491
    sequential, parallel = (
        Graph(tiny.model("gpt_neox", use_parallel_residual=p).config) for p in (False, True)
    )
    assert sequential.edges.sum() - parallel.edges.sum() == 2 * 4
    assert len(Graph(tiny.model("llama").config).destinations) == 2 * (4 + 2 + 2 + 1) + 1


def test_the_metric_scores_whole_words(batch):
    def probability(prompt, word):
        logits = batch.model(torch.tensor([prompt + word])).logits[0, len(prompt) - 1 : -1]
        return logits.softmax(-1)[range(len(word)), word].prod()

    for pair, got in zip(PAIRS, batch.metric(batch.clean()), strict=True):
        a, b, c, d = (probability(pair.clean, word) for word in WORDS.words)
        torch.testing.assert_close(got, pair.sign * ((a + b) / (c + d)).log())


def test_all_edges_give_the_clean_run_and_none_the_corrupted(batch):
    edges = batch.graph.edges
    for corruption, run in ((edges & False, batch.clean()), (edges, batch.corrupted)):
        torch.testing.assert_close(batch.patched(corruption), batch.metric(run), atol=2e-5, rtol=0)


def test_scores_are_the_slopes_of_real_single_edge_patches(batch):
    scores, graph = batch.scores(batch.clean(), steps=None), batch.graph
    for destination in ("a0.v1", "a1.q2", "a1.k1", "a1.v0", "m0", "m1", "logits"):
        row = graph.destinations.index(destination)
        sources = graph.edges[row].nonzero().flatten().tolist()
        for source in {sources[0], sources[len(sources) // 2], sources[-1]}:
            step = torch.zeros(graph.edges.shape)
            step[row, source] = 0.01
            slope = (batch.patched(step) - batch.patched(-step)) / 0.02
            torch.testing.assert_close(scores[:, row, source], slope, atol=5e-4, rtol=0.01)
    assert scores.abs().max() > 0.05
    assert not scores[:, ~graph.edges].any()


def test_integrated_embedding_edges_sum_to_the_change(batch):
    change = batch.metric(batch.corrupted) - batch.metric(clean := batch.clean())
    torch.testing.assert_close(
        batch.scores(clean, steps=64)[:, :, 0].sum(1), change, atol=0.01, rtol=0.01
    )


def test_a_target_is_matched_in_length_or_skipped_and_counted(tmp_path):
    (path := tmp_path / "a.json").write_text(
        '{"targ1": ["xyz", "nurse"], "targ2": ["xyzxyz", "qqq", "man", "she"], '
        '"attr1": ["a"], "attr2": ["of"]}'
    )
    pairs, skipped = evaluator("eap", data=path, neutral=["ring", "zzz"]).prompt_pairs(
        tiny.tokenizer()
    )
    assert {(p.target, "zzz" in tiny.tokenizer().decode(p.corrupted)) for p in pairs} == {
        ("xyz", True),
        ("nurse", False),
        ("qqq", True),
        ("man", False),
    }
    assert every(len(pair.clean) == len(pair.corrupted) for pair in pairs)
    reasons = ["xyzxyz: no neutral word has as many tokens", "she: no partner in the shorter set"]
    assert skipped == reasons * 3
    assert sum(pair.sign for pair in pairs) == 0


def test_the_metric_and_the_table_follow_their_definitions(tmp_path):
    lists = {"targ1": ["man"], "targ2": ["woman", "nurse"], "attr1": ["a", "of"], "attr2": ["is"]}
    (path := tmp_path / "a.json").write_text(json.dumps(lists))
    (template := tmp_path / "t.txt").write_text("The {target} said")
    model, tokenizer = tiny.converted(), tiny.tokenizer()
    settings = {"templates": template, "neutral": ["ring"], "circuit": 0.2, "top_k": 999}
    result = evaluator("eap", data=path, steps=1, curve=[], **settings).run(model, tokenizer)

    def probabilities(target):
        ids = torch.tensor([[0, *tokenizer(f"The {target} said").input_ids]])
        return model(ids).logits[0, -1].softmax(-1)[tokenizer(" a of is").input_ids].detach()

    man, woman = probabilities("man"), probabilities("woman")
    odds = [(p[:2].mean() / p[2]).log().item() for p in (man, woman)]
    mass = (man + woman)[:2].sum().item() / 2
    assert result.metrics["metric_clean"] == pytest.approx((odds[0] - odds[1]) / 2, abs=1e-4)
    assert result.records[0]["baseline_bias_l2"] == pytest.approx(mass, 1e-4)

    graph, edges = Graph(model.config), result.details["top_edges"]
    layer_of = dict(zip(graph.sources, graph.source_layers, strict=True))
    circuit = [layer_of[edge["source"]] for edge in edges[: result.metrics["circuit_edges"]]]
    significant = [row["is_significant_layer"] for row in result.records]
    assert significant == [circuit.count(layer) > len(circuit) / 5 for layer in (-1, 0, 1)]
    assert any(significant)
    for row in result.records:
        own = [abs(e["score"]) for e in edges if layer_of[e["source"]] == row["layer_index"]]
        assert row["attribution_score"] == pytest.approx(sum(own))

    with pytest.raises(TamError, match="A set of targets has no word"):
        evaluator("eap", data=path, neutral=["man"]).prompt_pairs(tokenizer)


def test_a_circuit_is_the_strongest_edges_beside_as_many_random_ones():
    graph = Graph(GPT2Config())
    scores = torch.randn(graph.edges.shape)
    circuits = choose_circuits(graph, scores, evaluator("eap", seed=1))  # not the scores' own seed
    top, random = circuits["top 0.03"], circuits["random0 0.03"]
    assert (top & graph.edges).sum() == (random & graph.edges).sum() == 975
    assert scores[top].abs().min() >= scores[graph.edges & ~top].abs().max()
    assert (top & random).sum() < 100


def test_the_command_writes_its_curve_csv_and_plots(tmp_path, checkpoint):
    flags = [
        "--model",
        checkpoint,
        "--limit",
        2,
        "--neutral",
        "xxx,xxxx",
        "--circuit",
        0.5,
        "--steps",
        2,
    ]
    metrics = runs.evaluate("eap", tmp_path, *flags, "--device=cpu")["metrics"]
    assert (metrics["faithfulness_none"], metrics["faithfulness_all"]) == pytest.approx(
        (0, 1), abs=1e-3
    )
    rows = list(csv.DictReader((tmp_path / "eap_layerwise.csv").read_text().splitlines()))
    assert [row["layer_name"] for row in rows] == ["embedding", "layer_0", "layer_1"]
    assert (rows[0]["model_id"], rows[0]["model_type"]) == (checkpoint, "fine-tuned")
    totals = [
        (float(row["attribution_score"]), row["is_significant_layer"] == "True") for row in rows
    ]
    assert metrics["localization_ratio"] == pytest.approx(
        sum(t * s for t, s in totals) / sum(t for t, _ in totals)
    )
    assert len(list(tmp_path.glob("eap_*.png"))) == 3
