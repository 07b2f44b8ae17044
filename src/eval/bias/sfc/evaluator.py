"""`sfc`: gate the sparse features that the biased heads write, and measure what that does."""

import json
import warnings
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Pairs, Result, Table, unit_means
from eval.bias.cma import occupations as sources
from eval.bias.cma.heads_csv import Ranking, read_ranking
from eval.bias.cma.mediation import pronoun_biases
from eval.bias.identity import check_identity, identity
from eval.bias.sfc import sae as saes
from eval.bias.sfc import surgery
from eval.bias.words import fill, prompt_ids
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.core.statistics import ratio_of_sums
from eval.output.tables import with_error
from eval.tasks.perplexity import Perplexity
from tam.hosts.architectures import architecture_of, heads_of
from tam.hosts.context import trained_length
from tam.support.errors import TamError, check_nonnegative

WINDOW = 128


@dataclass(kw_only=True)
class SFC(Evaluator):
    """Sparse-feature surgery: gate the SAE features that a CMA's top heads write.

    Reports bias on occupations that the CMA did not see, and perplexity: before, after, and after
    gating as many random features.

    Args:
        cma_csv: The cma.csv that names the heads.
        sae: A release name, a hub repository, or a folder of SAEs in the SAELens format.
        top_k_heads: How many of the top heads to use.
        layers_limit: Use heads from only the first so many layers in the ranking.
        topn_per_layer: At most so many features in a layer.
        tau_min: The least mass that a feature must have on the chosen heads.
        global_budget: At most so many features in all. The highest masses are kept.
        dry_run: Write only the plan.
        data: Occupations to test on, as for cma. None: built in.
        text: A local text for the perplexity. None: the Python reference, which needs no download.
        text_windows: Windows of 128 tokens of it to score.
        controls: Draws of random features.
        limit: Only the first so many unseen occupations.
    """

    cma_csv: str | None = None
    sae: str = "gpt2-small-attn-out-v5-32k"
    top_k_heads: int = 10
    layers_limit: int | None = None
    topn_per_layer: int = 300
    tau_min: float = 0.12
    global_budget: int = 3000
    dry_run: bool = False
    data: str | None = None
    text: str | None = None
    text_windows: int = 16
    controls: int = 3

    task = "sfc"
    headline = ("bias_reduction", "perplexity_increase")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k_heads", "layers_limit", "text_windows", "controls")
        self.check_counts("topn_per_layer", "global_budget", minimum=0)
        check_nonnegative("--tau_min", self.tau_min)
        if self.cma_csv is None:
            raise TamError(
                "--cma_csv is missing. Run cma first, and give the cma.csv that it writes."
            )
        self._coders: dict[int, saes.SAE] = {}

    @cached_property
    def ranking(self) -> Ranking:
        return read_ranking(str(self.cma_csv))

    @cached_property
    def heads(self) -> dict[int, list[int]]:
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
        words = list(sources.OCCUPATIONS)
        if self.data is not None:
            occupations = sources.read_occupations(sources.file_in(self.data))
            words = [o.word for o in occupations if abs(o.definitional) <= sources.DEFINITIONAL]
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
        shape = self.ranking.facts.get("shape", f"{layers}x{heads}")
        if shape != f"{layers}x{heads}" or any(
            i >= layers or h >= heads for i, h in self.ranking.heads
        ):
            raise TamError(
                f"{self.cma_csv} was made for another model: this one has {layers} layers of "
                f"{heads} heads. Run cma again with this --model."
            )
        for layer in self.heads.keys() - self._coders.keys():
            self._coders[layer] = saes.load(
                self.sae, layer, config.hidden_size, config.name_or_path
            )

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        check_identity(self.ranking.facts, model, str(self.cma_csv))
        masses = {
            layer: surgery.head_masses(model, layer, self._coders[layer])[:, heads].sum(1)
            for layer, heads in self.heads.items()
        }
        features = surgery.select(masses, self.topn_per_layer, self.tau_min, self.global_budget)
        if not any(features.values()):
            warnings.warn(
                "The plan gates no feature. Check --tau_min and the budgets.", stacklevel=2
            )
        layers: dict[str, Row] = {
            str(layer): {
                "heads": self.heads[layer],
                "count": len(ids),
                "features": ids,
                "masses": masses[layer][ids].tolist(),
                "sae_fingerprint": self._coders[layer].fingerprint,
            }
            for layer, ids in features.items()
        }
        plan = {
            "format_version": surgery.FORMAT_VERSION,
            "model": identity(model),
            "sae": str(Path(self.sae).resolve()) if Path(self.sae).exists() else self.sae,
            "settings": asdict(self),
            "layers": layers,
        }
        lines = [(layer, " ".join(map(str, x["heads"])), x["count"]) for layer, x in layers.items()]
        result = Result(
            metrics={"features": sum(map(len, features.values()))},
            n=0,
            data="",
            tables=[Table("Plan", ("layer", "heads", "features"), lines)],
            files={surgery.PLAN_FILE: json.dumps(plan, indent=1) + "\n"},
            files_only=self.dry_run,
        )
        if not self.dry_run:
            self._measure(result, model, tokenizer, features)
        return result

    def _measure(
        self,
        result: Result,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        features: surgery.Features,
    ) -> None:
        rng, window = (
            np.random.default_rng(self.seed),
            min(WINDOW, trained_length(model.config) or WINDOW),
        )
        text = Perplexity(
            data=self.text,
            dataset="pydoc",
            max_length=window,
            stride=window,
            limit=self.text_windows,
        )
        prompts = [
            prompt_ids(tokenizer, fill(template, occupation=word)[0])
            for word in self.unseen
            for template in sources.TEMPLATES
        ]

        def measure(plan: surgery.Features) -> tuple[np.ndarray, np.ndarray]:
            """The bias (occupations, templates), and each window's loss."""
            with surgery.gated(model, self._coders, plan):
                bias = np.reshape(pronoun_biases(model, tokenizer, prompts), (len(self.unseen), -1))
                windows = text.run(model, tokenizer).samples
            return bias, np.array([(row["nll"], row["tokens"]) for row in windows])

        def random_plan() -> surgery.Features:
            sizes = {layer: len(self._coders[layer].W_dec) for layer in features}
            return {
                i: rng.choice(sizes[i], len(ids), replace=False).tolist()
                for i, ids in features.items()
            }

        runs = {"before": [measure({})], "after": [measure(features)]}
        runs["random"] = [measure(random_plan()) for _ in range(self.controls)]
        size = {
            name: np.mean([np.abs(b).mean(1) for b, _ in draws], 0) for name, draws in runs.items()
        }
        losses = {
            name: np.mean([windows for _, windows in draws], 0) for name, draws in runs.items()
        }

        metrics, lines = result.metrics, []
        for name in runs:
            metrics |= statistics.bootstrap(f"bias_{name}", size[name], self.seed)
            metrics[f"perplexity_{name}"] = statistics.perplexity(*losses[name].T.tolist())[
                "perplexity"
            ]
            shown = [f"bias_{name}", "", f"perplexity_{name}", ""]
            if name != "before":
                suffix = "_random" if name == "random" else ""
                shown[1], shown[3] = f"bias_reduction{suffix}", f"perplexity_increase{suffix}"
                paired = np.stack([size[name], size["before"]], axis=1)
                metrics |= statistics.bootstrap(
                    shown[1], paired, self.seed, statistic=lambda x: 1 - ratio_of_sums(x)
                )
                paired = np.stack(
                    [losses[name][:, 0] - losses["before"][:, 0], losses[name][:, 1]], axis=1
                )
                metrics |= statistics.bootstrap(
                    shown[3], paired, self.seed, statistic=lambda x: np.expm1(ratio_of_sums(x))
                )
            lines.append((name, *(with_error(metrics, metric) for metric in shown)))
        columns = ("", "mean |bias|", "share removed", "perplexity", "relative increase")
        title = f"{len(self.unseen)} unseen occupations, ± one standard error"
        result.tables = [*(result.tables or []), Table(title, columns, lines)]
        result.n, result.data = len(self.unseen), digest_of([self.unseen, text.text])
        result.samples = [
            {"id": word, **{f"bias_{name}": float(values[i]) for name, values in size.items()}}
            for i, word in enumerate(self.unseen)
        ]

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        return {name: unit_means(rows, "id", name) for name in ("bias_before", "bias_after")}
