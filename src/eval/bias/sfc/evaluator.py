"""`sfc`: gate the sparse features that the biased heads write, and measure what that does."""

import json
import warnings
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Scores, View, unit_means
from eval.bias.cma.occupations import OCCUPATIONS, file_in, read_occupations
from eval.bias.cma.ranking import Ranking, read_ranking
from eval.bias.identity import check_identity, made_on
from eval.bias.sfc import surgery
from eval.bias.sfc.outcomes import Outcome, mean_outcome, measure, metrics_of
from eval.bias.sfc.sae import SAE
from eval.bias.sfc.sae_files import load_sae
from eval.bias.sfc.settings import SFCSettings
from eval.bias.sfc.surgery import Features
from eval.bias.sfc.view import view_of
from eval.core.journal import Journal, Row
from eval.core.statistics import ratio_terms
from eval.tasks.perplexity import Perplexity
from tam.hosts.architectures import architecture_of, heads_of
from tam.hosts.context import trained_length
from tam.support.digests import digest_of
from tam.support.errors import TamError

WINDOW = 128


class SFC(SFCSettings, Evaluator):
    task = "sfc"
    topic = "Bias"
    declared = {
        "bias_reduction": Metric("share of gender bias that gating features removes"),
        "perplexity_increase": Metric("rise in perplexity from gating features", better="lower"),
    }
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._saes: dict[int, SAE] = {}

    @cached_property
    def ranking(self) -> Ranking:
        return read_ranking(str(self.cma_csv))

    @cached_property
    def heads(self) -> dict[int, list[int]]:
        """The chosen heads, by layer."""
        layers = list(dict.fromkeys(layer for layer, _ in self.ranking.heads))[: self.layers_limit]
        top = [pair for pair in self.ranking.heads if pair[0] in layers][: self.top_k_heads]
        return {
            layer: [h for at, h in top if at == layer] for layer in sorted({at for at, _ in top})
        }

    @cached_property
    def unseen(self) -> list[str]:
        if "occupations" not in self.ranking.facts:
            warnings.warn(
                f"{self.cma_csv} does not say which occupations it was made on, so those that "
                "the surgery is tested on may not be unseen.",
                stacklevel=2,
            )
        seen = self.ranking.facts.get("occupations", "").casefold().split(" / ")
        words = list(OCCUPATIONS)
        if self.data is not None:
            words = [o.word for o in read_occupations(file_in(self.data)) if not o.is_gendered]
        if not (unseen := [word for word in words if word.casefold() not in seen][: self.limit]):
            raise TamError(
                f"{self.cma_csv} has seen every test occupation. Give others with --data."
            )
        return unseen

    def prepare(self, config: PreTrainedConfig | None) -> None:
        _ = self.heads, self.dry_run or self.unseen
        if config is None:
            return
        architecture_of(config, "sfc, which gates features inside a model,")
        layers, heads = config.num_hidden_layers, heads_of(config).query
        if not self.ranking.fits(layers, heads):
            raise TamError(
                f"{self.cma_csv} was made for another model: this one has {layers} layers of "
                f"{heads} heads. Run cma again with this --model."
            )
        for layer in self.heads.keys() - self._saes.keys():
            self._saes[layer] = load_sae(self.sae, layer, config.hidden_size, config.name_or_path)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        check_identity(self.ranking.facts, model, str(self.cma_csv))
        features, masses = self._choose_features(model)
        metrics: dict[str, float] = {"features": sum(map(len, features.values()))}
        files = {surgery.PLAN_FILE: self._plan_text(model, features, masses)}
        if self.dry_run:
            return Scores(metrics=metrics, n=0, data="", files=files, files_only=True)
        text = self._perplexity(model.config)
        outcomes = self._outcomes(model, tokenizer, features, text)
        return Scores(
            metrics=metrics | metrics_of(outcomes, self.seed),
            n=len(self.unseen),
            data=digest_of([self.unseen, text.text]),
            samples=[
                {"id": word, **{f"bias_{name}": float(o.bias[i]) for name, o in outcomes.items()}}
                for i, word in enumerate(self.unseen)
            ],
            files=files,
        )

    def _choose_features(self, model: PreTrainedModel) -> tuple[Features, dict[int, Tensor]]:
        """The features to gate, and every feature's mass on the chosen heads."""
        masses = {
            layer: surgery.head_masses(model, layer, self._saes[layer])[:, heads].sum(1)
            for layer, heads in self.heads.items()
        }
        features = surgery.select(masses, self.topn_per_layer, self.tau_min, self.global_budget)
        if not any(features.values()):
            warnings.warn(
                "The plan gates no feature. Check --tau_min and the budgets.", stacklevel=2
            )
        return features, masses

    def _plan_text(
        self, model: PreTrainedModel, features: Features, masses: dict[int, Tensor]
    ) -> str:
        layers = {
            str(layer): {
                "heads": self.heads[layer],
                "count": len(ids),
                "features": ids,
                "masses": masses[layer][list(ids)].tolist(),
                "sae_fingerprint": self._saes[layer].fingerprint,
            }
            for layer, ids in features.items()
        }
        plan = {
            "format_version": surgery.FORMAT_VERSION,
            "model": made_on(model),
            "sae": str(Path(self.sae).resolve()) if Path(self.sae).exists() else self.sae,
            "settings": asdict(self),
            "layers": layers,
        }
        return json.dumps(plan, indent=1) + "\n"

    def _perplexity(self, config: PreTrainedConfig) -> Perplexity:
        size = min(WINDOW, trained_length(config) or WINDOW)
        return Perplexity(
            data=self.text, dataset="pydoc", max_length=size, stride=size, limit=self.text_windows
        )

    def _outcomes(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        features: Features,
        text: Perplexity,
    ) -> dict[str, Outcome]:
        """With no feature gated, with these, and with as many random ones."""
        rng = np.random.default_rng(self.seed)

        def outcome(chosen: Features) -> Outcome:
            with surgery.gated(model, self._saes, chosen):
                return measure(model, tokenizer, self.unseen, text)

        def random_features() -> Features:
            return {
                layer: rng.choice(len(self._saes[layer].W_dec), len(ids), replace=False).tolist()
                for layer, ids in features.items()
            }

        return {
            "before": outcome({}),
            "after": outcome(features),
            "random": mean_outcome([outcome(random_features()) for _ in range(self.controls)]),
        }

    def present(self, scores: Scores) -> View:
        return view_of(scores)

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        pairs = {name: unit_means(rows, "id", name) for name in ("bias_before", "bias_after")}
        left = ratio_terms(*([row[name] for row in rows] for name in ("bias_after", "bias_before")))
        terms = {row["id"]: (1 - term, 1.0) for row, term in zip(rows, left, strict=True)}
        return pairs | {"bias_reduction": terms}
