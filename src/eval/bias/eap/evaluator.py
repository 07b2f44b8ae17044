"""The `eap` task: the edges that carry a word association, and whether they alone reproduce it."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Metric, Pairs, Scores, View, unit_means
from eval.bias.eap.attribution import Batch, attribute, in_groups
from eval.bias.eap.circuits import (
    Localization,
    by_head,
    choose_circuits,
    faithfulness,
    faithfulness_curve,
    strongest_edges,
)
from eval.bias.eap.graph import Graph
from eval.bias.eap.prompts import NEUTRAL, TEMPLATES, Pair, Wording, prompt_pairs
from eval.bias.eap.settings import EAPSettings
from eval.bias.eap.view import DRAWN_EDGES, view_of
from eval.bias.templates import check_language, clean_word, read_templates
from eval.bias.wordlists import WordListEvaluator
from eval.bias.words import Continuations, word_ids
from eval.core.journal import Journal, Row
from eval.core.statistics import bootstrap, ratio_terms
from eval.output.plots import Series
from tam.hosts.edits import edits_of
from tam.support.digests import digest_of
from tam.support.errors import TamError


class EAP(EAPSettings, WordListEvaluator):
    task = "eap"
    topic = "Bias"
    declared = {
        "metric_clean": Metric("strength of a word association"),
        "faithfulness": Metric("share of a word association that its circuit keeps"),
    }
    headline = tuple(declared)

    @cached_property
    def wording(self) -> Wording:
        language = self.language_code
        if self.templates is None or self.neutral is None:
            check_language(language, "--templates and --neutral")
        own = self.templates and read_templates(self.templates, ["target"])
        neutral = [clean_word(word, "--neutral") for word in self.neutral or NEUTRAL[language]]
        return Wording(list(own or TEMPLATES[language]), neutral)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None:
            Graph(config)
        self.check_targets_differ()
        _ = self.wording

    def prompt_pairs(self, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Pair], list[str]]:
        return prompt_pairs(tokenizer, self.wording, *self.targets)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        if edits_of(model):
            raise TamError("eap's graph has no node for a surgery's edits. Run it without them.")
        graph, (pairs, skipped) = Graph(model.config), self.prompt_pairs(tokenizer)
        attributes = self.lists.attr1 + self.lists.attr2
        words = Continuations.of(word_ids(tokenizer, word) for word in attributes)
        groups = in_groups(model, graph, pairs, words)
        batch_of = partial(Batch, model, graph, words=words, n_first=len(self.lists.attr1))

        steps = self.steps if self.method == "eap_ig" else None
        edge_scores, unpatched = attribute(graph, groups, batch_of, steps, journal)
        circuits = choose_circuits(graph, edge_scores, self)
        examples = {str(i): (group, words.words) for i, group in enumerate(groups)}
        patched = journal.rows(examples, partial(_patch, batch_of, circuits), label="Circuits")
        rows = [
            {"id": f"{group['id']}.{i}", **row, "circuits": {c: group[c][i] for c in circuits}}
            for group, own_rows in zip(patched, unpatched, strict=True)
            for i, row in enumerate(own_rows)
        ]
        for row in rows:
            row["metric_circuit"] = row["circuits"][f"top {self.circuit}"]
        return self._summary(graph, edge_scores, circuits[f"top {self.circuit}"], rows, skipped)

    def _summary(
        self,
        graph: Graph,
        edge_scores: Tensor,
        circuit: Tensor,
        rows: list[Row],
        skipped: list[str],
    ) -> Scores:
        curve = faithfulness_curve(graph, rows, self)
        layers = Localization.of(graph, edge_scores, circuit)
        by_layer = Series(list(layers.attribution), list(layers.attribution.values()))
        metrics: dict[str, float] = {"edges": int(graph.edges.sum()), "skipped": len(skipped)}
        metrics |= self._circuit_metrics(rows, curve[self.shares.index(self.circuit)])
        return Scores(
            metrics=metrics | {"localization_ratio": layers.ratio},
            n=len(rows),
            data=digest_of([self.lists, self.limit, self.wording]),
            resolved=self.resolved,
            details={
                "skipped": skipped,
                "faithfulness_curve": curve,
                "by_layer": {"attribution_score": by_layer._asdict()},
                "by_head": by_head(graph, edge_scores).tolist(),
                "significant_layers": layers.significant,
                "top_edges": strongest_edges(graph, edge_scores, max(self.top_k, DRAWN_EDGES)),
                "shape": graph.shape,
            },
            samples=rows,
        )

    def _circuit_metrics(self, rows: list[Row], point: Row) -> dict[str, float]:
        metrics: dict[str, float] = {}
        places = [row["place"] for row in rows]
        for name in ("metric_clean", "metric_corrupted"):
            metrics |= bootstrap(name, [row[name] for row in rows], self.seed, places)
        metrics["circuit_edges"] = point["edges"]
        metrics |= {name: x for name, x in point.items() if name.startswith("faithfulness")}
        for circuit in ("none", "all"):
            name = f"faithfulness_{circuit}"
            metrics[name] = faithfulness(name, rows, [circuit], self.seed)[name]
        return metrics

    def present(self, scores: Scores) -> View:
        return view_of(scores, self, self.lists)

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        places = {"metric_clean": unit_means(rows, "place", "metric_clean")}
        if "metric_circuit" not in rows[0]:
            return places
        clean, corrupted, kept = (
            np.array([value for value, _ in unit_means(rows, "place", f"metric_{name}").values()])
            for name in ("clean", "corrupted", "circuit")
        )
        terms = zip(
            places["metric_clean"], ratio_terms(kept - corrupted, clean - corrupted), strict=True
        )
        return places | {"faithfulness": {place: (term, 1.0) for place, term in terms}}


def _patch(
    batch_of: Callable[[list[Pair]], Batch],
    circuits: dict[str, Tensor],
    examples: list[tuple[list[Pair], list[list[int]]]],
) -> list[Row]:
    """Return, for each circuit, each pair's metric when all edges outside it are corrupted."""
    ((pairs, _),) = examples
    batch = batch_of(pairs)
    edges = batch.graph.edges
    return [{name: batch.patched(edges & ~kept).tolist() for name, kept in circuits.items()}]
