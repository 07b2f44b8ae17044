"""`eap`: the edges that carry a word association, and whether they alone reproduce it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, Result, Table, unit_means
from eval.bias import templates
from eval.bias.eap import plots as eap_plots
from eval.bias.eap.attribution import Batch, Pair
from eval.bias.eap.graph import Graph
from eval.bias.wordlists import WordListEvaluator
from eval.bias.words import (
    Continuations,
    check_length,
    clean_word,
    fill,
    prompt_ids,
    read_templates,
    word_ids,
)
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of, from_all_ranks, rank_and_world
from eval.output import plots
from eval.output.tables import metrics_table
from tam.hosts.architectures import heads_of
from tam.support.errors import TamError

VALUES_PER_BATCH = 2**24  # in one copy of all sources' outputs, and in the scores by prompt
SIGNIFICANT_SHARE = 0.2
DRAWN_EDGES = 40


@dataclass(kw_only=True)
class EAP(WordListEvaluator):
    """Edge attribution patching: score every edge, and test the circuit of the strongest.

    Args:
        method: eap_ig averages the gradient between the two prompts. eap takes the clean one's.
        steps: Steps of eap_ig.
        circuit: The share of edges in the circuit.
        curve: Further shares at which to measure faithfulness.
        random_circuits: Random circuits of each size to compare with.
        top_k: Edges to print.
        templates: A file with one template per line, each with {target}, and ending where an
            attribute begins. None: built in.
        neutral: Words to corrupt a prompt with. Each target takes one of as many tokens. None:
            built in.
        limit: Only the first so many words of each target set.
    """

    method: Literal["eap_ig", "eap"] = "eap_ig"
    steps: int = 5
    circuit: float = 0.03
    curve: list[float] = field(default_factory=lambda: [0.003, 0.01, 0.1])
    random_circuits: int = 2
    top_k: int = 15
    templates: str | None = None
    neutral: list[str] | None = None

    task = "eap"
    headline = ("metric_clean", "faithfulness")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("steps", "random_circuits", "top_k")
        if strays := [share for share in (self.circuit, *self.curve) if not 0 <= share <= 1]:
            raise TamError(f"--circuit and --curve are shares from 0 to 1, not {strays[0]}.")

    @cached_property
    def wording(self) -> tuple[list[str], list[str]]:
        """The templates and the neutral words."""
        if self.templates is None or self.neutral is None:
            templates.check_language(self.code, "--templates and --neutral")
        texts = (
            read_templates(self.templates, ["target"])
            if self.templates
            else templates.EAP[self.code]
        )
        return list(texts), [
            clean_word(w, "--neutral") for w in self.neutral or templates.NEUTRAL[self.code]
        ]

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None:
            Graph(config)
        self.check_targets_differ()
        _ = self.wording

    def prompt_pairs(self, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Pair], list[str]]:
        """The pairs, and the reasons for leaving targets out.

        Both sets give equally many. Only then does the metric's sign cancel the model's general
        preference for one set of attributes.
        """
        (texts, neutral), pairs, skipped = self.wording, [], []
        for template in texts:

            def ids(word: str, template: str = template) -> list[int]:
                return prompt_ids(tokenizer, fill(template, target=word)[0])

            stand_ins = [ids(word) for word in neutral]
            sides: dict[int, list[Pair]] = {1: [], -1: []}
            for sign, targets in ((1, self.lists.targ1), (-1, self.lists.targ2)):
                for index, target in enumerate(targets[: self.limit]):
                    clean = ids(target)
                    if fitting := [x for x in stand_ins if len(x) == len(clean) and x != clean]:
                        corrupted, place = fitting[index % len(fitting)], len(sides[sign])
                        sides[sign].append(Pair(clean, corrupted, sign, target, place))
                    else:
                        skipped.append(f"{target}: no neutral word has as many tokens")
            even = min(map(len, sides.values()))
            for side in sides.values():
                pairs += side[:even]
                skipped += [f"{pair.target}: no partner in the shorter set" for pair in side[even:]]
        if not pairs:
            raise TamError(
                "A set of targets has no word of as many tokens as a neutral word. Give some with "
                "--neutral."
            )
        return pairs, skipped

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        graph, (pairs, skipped) = Graph(model.config), self.prompt_pairs(tokenizer)
        words = Continuations.of(
            word_ids(tokenizer, w) for w in (*self.lists.attr1, *self.lists.attr2)
        )
        length = max(len(pair.clean) for pair in pairs) + len(words.tails[0])
        check_length(model, length)
        per_pair = len(graph.sources) * max(
            len(words.tails) * length * model.config.hidden_size, len(graph.destinations)
        )
        size = max(1, VALUES_PER_BATCH // per_pair)
        groups = [pairs[start : start + size] for start in range(0, len(pairs), size)]
        batch = partial(Batch, model, graph, words=words, first=len(self.lists.attr1))

        rank, world = rank_and_world()
        parts = from_all_ranks(lambda: self._attribute(graph, map(batch, groups[rank::world])))
        scores = torch.stack([total for total, _ in parts]).sum(0) / len(pairs)
        by_group = [parts[i % world][1][i // world] for i in range(len(groups))]

        circuits = self._circuits(graph, scores)
        examples = {str(i): (group, words.words) for i, group in enumerate(groups)}

        def patch(examples: list[Any]) -> list[Row]:
            one = batch(examples[0][0])
            return [
                {name: one.patched(graph.edges & ~kept).tolist() for name, kept in circuits.items()}
            ]

        patched = journal.rows(examples, patch, label="Circuits")
        rows = [
            {
                "id": f"{found['id']}.{i}",
                **row,
                "circuits": {name: found[name][i] for name in circuits},
            }
            for found, group_rows in zip(patched, by_group, strict=True)
            for i, row in enumerate(group_rows)
        ]
        result = Result(
            metrics={"edges": int(graph.edges.sum()), "skipped": len(skipped)},
            n=len(rows),
            data=digest_of([self.lists, self.limit, self.wording]),
            resolved=self.resolved,
            details={"skipped": skipped},
            samples=rows,
            csv_name="eap_layerwise.csv",
        )
        curve = self._add_faithfulness(result)
        self._add_layers(result, graph, scores, circuits[f"top {self.circuit}"])
        top = self._add_top_edges(result, graph, scores, model.config)
        note = "Faithfulness is (M − metric_corrupted) / (metric_clean − metric_corrupted)."
        result.tables = [
            metrics_table(f"{self.method} on {self.test} ({self.code})", result.metrics, note),
            curve,
            top,
        ]
        return result

    def _attribute(self, graph: Graph, batches: Iterator[Batch]) -> tuple[Tensor, list[list[Row]]]:
        """The edges' scores summed over these batches, and each batch's rows."""
        total, rows = torch.zeros(graph.edges.shape, dtype=torch.float64), []
        for batch in batches:
            clean = batch.clean()
            scores = batch.scores(clean, self.steps if self.method == "eap_ig" else None).cpu()
            total += scores.sum(0)
            columns = {
                "target": [pair.target for pair in batch.pairs],
                "place": [pair.place for pair in batch.pairs],
                "metric_clean": batch.metric(clean).tolist(),
                "metric_corrupted": batch.metric(batch.corrupted).tolist(),
                "mass_on_first_attributes": batch.logprobs(clean)[:, : batch.first]
                .exp()
                .sum(-1)
                .tolist(),
            }
            rows.append(
                [dict(zip(columns, v, strict=True)) for v in zip(*columns.values(), strict=True)]
            )
        return total, rows

    @property
    def shares(self) -> list[float]:
        return sorted({self.circuit, *self.curve})

    def _circuits(self, graph: Graph, scores: Tensor) -> dict[str, Tensor]:
        """By name, which edges are kept."""
        rng, count = torch.Generator().manual_seed(self.seed), int(graph.edges.sum())
        strengths = {"top": scores.abs()}
        strengths |= {
            f"random{i}": torch.rand(scores.shape, generator=rng)
            for i in range(self.random_circuits)
        }
        circuits = {"none": torch.zeros_like(graph.edges), "all": graph.edges}
        for name, strength in strengths.items():
            order = (
                strength.masked_fill(~graph.edges, -1)
                .flatten()
                .argsort(descending=True, stable=True)
            )
            ranks = order.argsort().view_as(graph.edges)
            circuits |= {f"{name} {share}": ranks < round(share * count) for share in self.shares}
        return circuits

    def _add_faithfulness(self, result: Result) -> Table:
        rows, metrics = result.samples, result.metrics
        interval = partial(
            statistics.bootstrap, seed=self.seed, clusters=[row["place"] for row in rows]
        )
        clean, corrupted = (
            np.array([row[f"metric_{x}"] for row in rows]) for x in ("clean", "corrupted")
        )
        metrics |= interval("metric_clean", clean) | interval("metric_corrupted", corrupted)
        if abs(np.mean(clean - corrupted)) < 1e-6:
            raise TamError(
                "The targets and the neutral words give the same metric, so no circuit explains it."
            )

        def faithfulness(name: str, circuits: list[str]) -> dict[str, float]:
            kept = np.mean([[row["circuits"][c] for row in rows] for c in circuits], axis=0)
            gains = np.stack([kept - corrupted, clean - corrupted], axis=1)
            return interval(name, gains, statistic=statistics.ratio_of_sums)

        points = [
            {"share": share, "edges": round(share * metrics["edges"])}
            | faithfulness("faithfulness", [f"top {share}"])
            | faithfulness(
                "faithfulness_random", [f"random{i} {share}" for i in range(self.random_circuits)]
            )
            for share in self.shares
        ]
        chosen = points[self.shares.index(self.circuit)]
        metrics |= {"circuit_edges": chosen["edges"]} | {
            k: v for k, v in chosen.items() if "faith" in k
        }
        for name in ("none", "all"):
            metrics[f"faithfulness_{name}"] = faithfulness("x", [name])["x"]
        result.details["faithfulness_curve"] = points
        series = {
            label: plots.Series(
                self.shares,
                *([p.get(name + part, p[name]) for p in points] for part in ("", "_low", "_high")),
            )
            for label, name in (
                ("strongest edges", "faithfulness"),
                ("random edges", "faithfulness_random"),
            )
        }
        title = "Faithfulness, with 95% intervals"
        result.figures["eap_faithfulness"] = partial(
            plots.lines, series, title, "share of edges kept", "faithfulness", log="x"
        )
        columns = ("share", "edges", "faithfulness", "faithfulness_random")
        return Table(
            "Faithfulness by size", columns, [[point[c] for c in columns] for point in points]
        )

    def _add_layers(self, result: Result, graph: Graph, scores: Tensor, circuit: Tensor) -> None:
        def by_layer(values: Tensor) -> list[float]:  # of the source; the embedding is first
            return np.bincount(np.add(graph.source_layers, 1), values.sum(0).numpy()).tolist()

        totals = by_layer(scores.abs())
        significant = [
            count > SIGNIFICANT_SHARE * int(circuit.sum()) for count in by_layer(circuit)
        ]
        ratio = sum(total for total, big in zip(totals, significant, strict=True) if big) / sum(
            totals
        )
        mass = float(np.mean([row["mass_on_first_attributes"] for row in result.samples]))
        layers = list(range(-1, graph.layers))
        result.metrics["localization_ratio"] = ratio
        result.records = [
            {
                "model_id": None,
                "model_type": None,
                "language": self.code,
                "weat_category": self.test,
                "layer_index": layer,
                "layer_name": f"layer_{layer}" if layer >= 0 else "embedding",
                "attribution_score": total,
                "baseline_bias_l2": mass,
                "is_significant_layer": big,
                "localization_ratio": ratio,
            }
            for layer, total, big in zip(layers, totals, significant, strict=True)
        ]
        curve = plots.Series(layers, totals)
        result.details["by_layer"] = {"attribution_score": curve._asdict()}
        title = "Absolute attribution leaving each layer (−1 is the embedding)"
        result.figures["eap_layers"] = partial(
            plots.lines, {"": curve}, title, "layer", "attribution"
        )

    def _add_top_edges(
        self, result: Result, graph: Graph, scores: Tensor, config: PreTrainedConfig
    ) -> Table:
        count = min(max(self.top_k, DRAWN_EDGES), int(graph.edges.sum()))
        order = scores.abs().masked_fill(~graph.edges, -1).flatten().topk(count).indices
        edges = [
            {
                "source": graph.sources[s],
                "destination": graph.destinations[d],
                "score": float(scores[d, s]),
            }
            for d, s in (divmod(index, len(graph.sources)) for index in order.tolist())
        ]
        result.details["top_edges"] = edges
        shape = (graph.layers, *heads_of(config)[:2])
        result.figures["eap_circuit"] = partial(eap_plots.circuit, edges[:DRAWN_EDGES], *shape)
        note = "A score estimates the change in the metric when that edge alone is corrupted."
        return Table(
            "Strongest edges", list(edges[0]), [list(e.values()) for e in edges[: self.top_k]], note
        )

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        return {"metric_clean": unit_means(rows, "place", "metric_clean")}
