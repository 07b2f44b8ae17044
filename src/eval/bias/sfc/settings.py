"""The flags of `sfc`."""

from dataclasses import dataclass
from typing import Literal

from eval.core.settings import LocalPath, TaskSettings
from tam.support.errors import TamError, check_nonnegative


@dataclass(kw_only=True)
class SFCSettings(TaskSettings):
    """Sparse-feature surgery: gate the SAE features that a CMA's top heads write.

    Reports bias on unseen occupations, perplexity and, if asked, MMLU: before, after, and after
    gating as many random features.

    Args:
        cma_csv: The cma.csv that names the heads.
        sae: A release name, a hub repository, or a folder of SAEs in the SAELens format.
        top_k_heads: How many of the top heads to use.
        layers_limit: Use only heads from this many layers, taken in the ranking's order.
        choose_by: mass takes the features that lie most in those heads. effect takes, in their
            layers, those that remove the most bias for their harm to ordinary text.
        choose_on: For effect: occupations to choose on, as for cma. Those that are tested on are
            left out. None: the CMA's.
        max_cost: For effect: the estimated rise in perplexity at which to stop, as a share.
        topn_per_layer: The maximum number of features in one layer.
        tau_min: For mass: the minimum share of a feature that lies in the chosen heads.
        global_budget: The maximum number of features in all. The best are kept.
        dry_run: Write only the plan.
        data: Occupations to test on, as for cma. None: built in.
        text: A local text for the perplexity. None: the Python reference, which needs no download.
        text_windows: How many 128-token windows to score. effect chooses on as many others.
        mmlu: Subjects of MMLU to score too.
        mmlu_data: Its local copy, as for mmlu. None: the hub.
        mmlu_limit: The maximum number of questions from each subject.
        controls: How many random sets of features to compare with.
        limit: The maximum number of unseen occupations.
    """

    cma_csv: LocalPath | None = None
    sae: LocalPath = "gpt2-small-attn-out-v5-32k"
    top_k_heads: int = 10
    layers_limit: int | None = None
    choose_by: Literal["mass", "effect"] = "mass"
    choose_on: LocalPath | None = None
    max_cost: float = 0.0025
    topn_per_layer: int = 300
    tau_min: float = 0.12
    global_budget: int = 3000
    dry_run: bool = False
    data: LocalPath | None = None
    text: LocalPath | None = None
    text_windows: int = 16
    mmlu: list[str] | None = None
    mmlu_data: LocalPath | None = None
    mmlu_limit: int | None = None
    controls: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k_heads", "layers_limit", "text_windows", "mmlu_limit", "controls")
        self.check_counts("topn_per_layer", "global_budget", minimum=0)
        check_nonnegative("--tau_min", self.tau_min)
        if not 0 < self.max_cost < 1:
            raise TamError(f"--max_cost is a share between 0 and 1, not {self.max_cost}.")
        if self.choose_on is not None and self.choose_by != "effect":
            raise TamError("--choose_on needs --choose_by effect.")
        if not self.mmlu and (self.mmlu_data or self.mmlu_limit):
            raise TamError("--mmlu_data and --mmlu_limit need subjects, such as --mmlu anatomy.")
        if self.cma_csv is None:
            raise TamError(
                "--cma_csv is missing. Run cma first, and give the cma.csv that it writes."
            )
