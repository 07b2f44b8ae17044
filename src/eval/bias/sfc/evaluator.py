"""The `sfc` task: gate the SAE features that the biased heads write, and measure the result."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Scores, View
from eval.bias.cma.mediation import PRONOUNS
from eval.bias.cma.occupations import OCCUPATIONS, file_in, read_occupations
from eval.bias.cma.ranking import Ranking, read_ranking
from eval.bias.identity import check_identity, made_on
from eval.bias.sfc import outcomes, surgery
from eval.bias.sfc.effects import EffectSearch
from eval.bias.sfc.outcomes import Outcome
from eval.bias.sfc.sae import SAE
from eval.bias.sfc.sae_files import load_sae
from eval.bias.sfc.settings import SFCSettings
from eval.bias.sfc.surgery import Features
from eval.bias.sfc.view import view_of
from eval.bias.words import Continuations, word_ids
from eval.core.journal import Journal
from eval.tasks.mmlu.evaluator import MMLU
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
    pairs = staticmethod(outcomes.pairs_of)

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
    def seen(self) -> list[str]:
        """The occupations that the CMA run used, if its CSV names them."""
        return list(filter(None, self.ranking.facts.get("occupations", "").split(" / ")))

    @cached_property
    def unseen(self) -> list[str]:
        words = OCCUPATIONS if self.data is None else _neutral_occupations(self.data)
        if not (unseen := _without(words, self.seen)[: self.limit]):
            raise TamError(
                f"{self.cma_csv} has seen every test occupation. Give others with --data."
            )
        return unseen

    @cached_property
    def examples(self) -> list[str]:
        """The occupations that `--choose_by effect` chooses features on."""
        if self.choose_on is None:
            if not self.seen:
                raise TamError(f"{self.cma_csv} names no occupations. Give some with --choose_on.")
            return self.seen
        if not (words := _without(_neutral_occupations(self.choose_on), self.unseen)):
            raise TamError(f"Every occupation of --choose_on {self.choose_on} is tested on.")
        return words

    @cached_property
    def exam(self) -> MMLU | None:
        if not self.mmlu:
            return None
        return MMLU(subjects=self.mmlu, data=self.mmlu_data, limit=self.mmlu_limit)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        _ = self.heads, self.dry_run or self.unseen, self.choose_by == "mass" or self.examples
        if self.exam is not None:
            self.exam.prepare(config)
        if config is None:
            return
        architecture_of(config, "sfc, which gates features inside a model,")
        layers, heads = config.num_hidden_layers, heads_of(config).query
        if not self.ranking.fits(layers, heads):
            raise TamError(
                f"{self.cma_csv} was made for another model: this one has {layers} layers of "
                f"{heads} heads. Run cma again with this --model."
            )
        for layer in sorted(self.heads.keys() - self._saes.keys()):
            self._saes[layer] = load_sae(self.sae, layer, config.hidden_size, config.name_or_path)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        check_identity(self.ranking.facts, model, str(self.cma_csv))
        for layer, sae in self._saes.items():
            check_identity(sae.made_on, model, f"Layer {layer}'s SAE in {self.sae}")
        text = self._perplexity(model.config)
        masses = {
            layer: surgery.head_masses(model, layer, self._saes[layer])[:, heads].sum(1)
            for layer, heads in self.heads.items()
        }
        limits = self.topn_per_layer, self.global_budget
        if self.choose_by == "mass":
            features = surgery.select(masses, self.topn_per_layer, self.tau_min, self.global_budget)
        else:
            features = self._search(model, tokenizer, text, journal).choose(self.max_cost, *limits)
        if not any(features.values()):
            warnings.warn(
                "The plan gates no feature. Check --tau_min and the budgets.", stacklevel=2
            )
        metrics: dict[str, float] = {"features": sum(map(len, features.values()))}
        files = {surgery.PLAN_FILE: self._plan_text(model, features, masses)}
        if self.dry_run:
            return Scores(metrics=metrics, n=0, data="", files=files, files_only=True)
        found = self._outcomes(model, tokenizer, features, text, journal)
        return Scores(
            metrics=metrics | outcomes.metrics_of(found, self.seed),
            n=len(self.unseen),
            data=digest_of([self.unseen, text.text, *([self.exam.items] if self.exam else [])]),
            details={"known_to_be_unseen": bool(self.seen)},
            samples=outcomes.rows_of(found, self.unseen),
            files=files,
        )

    def _search(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: Perplexity,
        journal: Journal,
    ) -> EffectSearch:
        prompts = outcomes.prompts_for(tokenizer, self.examples)
        pronouns = Continuations.of(word_ids(tokenizer, word) for word in PRONOUNS)
        windows = torch.from_numpy(text.unscored_windows(tokenizer, model.config))
        return EffectSearch(model, self._saes, prompts, pronouns, windows, self.seed, journal)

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
        journal: Journal,
    ) -> dict[str, Outcome]:
        """Measure the model with nothing gated, with `features`, and with as many random ones."""
        rng = np.random.default_rng(self.seed)
        draws = [
            {
                layer: rng.choice(len(self._saes[layer].W_dec), len(ids), replace=False).tolist()
                for layer, ids in features.items()
            }
            for _ in range(self.controls)
        ]
        found = []
        for chosen in journal.track([{}, features, *draws], "Before, after and at random"):
            with surgery.gated(model, self._saes, chosen):
                found.append(outcomes.measure(model, tokenizer, self.unseen, text, self.exam))
        return {"before": found[0], "after": found[1], "random": outcomes.mean_outcome(found[2:])}

    def present(self, scores: Scores) -> View:
        return view_of(scores)


def _neutral_occupations(data: str) -> list[str]:
    return [x.word for x in read_occupations(file_in(data)) if not x.is_gendered]


def _without(words: Iterable[str], others: Iterable[str]) -> list[str]:
    unwanted = {word.casefold() for word in others}
    return [word for word in words if word.casefold() not in unwanted]
