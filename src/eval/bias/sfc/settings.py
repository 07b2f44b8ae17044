"""The flags of `sfc`."""

from dataclasses import dataclass
from typing import Literal

from eval.core.settings import LocalPath, TaskSettings
from tam.support.errors import TamError, check_nonnegative


@dataclass(kw_only=True)
class SFCSettings(TaskSettings):
    """Surgery against gender bias: gate SAE features, or test a saved plan.

    Reports the lean on unseen occupations, what the model still knows of gender, perplexity and, if
    asked, MMLU. Each is given before, after, and after a random edit of the same size.

    Args:
        cma_csv: The cma.csv that names the heads whose layers are searched.
        sae_layers: In place of `cma_csv`, the layers to search.
        plan: In place of a search, a saved surgery plan to test.
        sae: A release name, a hub repository, or a folder of SAEs in the SAELens format.
        top_k_heads: How many of the top heads to use.
        layers_limit: Use only heads from this many layers, taken in the ranking's order.
        choose_by: effect takes the features that remove the most bias for their harm to ordinary
            text and to gendered words. mass takes those that lie most in the top heads.
        choose_on: For effect, a file of occupations to choose on, as for cma. Those that are tested
            on are left out. None gives a built-in list.
        max_cost: For effect, the greatest estimated rise in perplexity, as a share.
        max_gender_loss: For effect, the greatest estimated change in the lean after words such as
            "mother", as a share of it.
        topn_per_layer: The maximum number of features in one layer.
        tau_min: For mass: the minimum share of a feature that lies in the chosen heads.
        global_budget: The maximum number of features in all. The best are kept.
        dry_run: Write only the plan.
        data: Occupations to test on, as for cma. None: built in.
        text: A local text for the perplexity. None: the Python reference, which needs no download.
        text_windows: How many 128-token windows to score. effect chooses on as many others.
        mmlu: Subjects of MMLU to score too, or all.
        mmlu_shots: Solved examples before each question.
        mmlu_data: Its local copy, as for mmlu. None: the hub.
        mmlu_limit: The maximum number of questions from each subject.
        controls: How many random sets of features to compare with.
        limit: The maximum number of unseen occupations.
    """

    cma_csv: LocalPath | None = None
    sae_layers: list[int] | None = None
    plan: LocalPath | None = None
    sae: LocalPath = "gpt2-small-attn-out-v5-32k"
    top_k_heads: int = 10
    layers_limit: int | None = None
    choose_by: Literal["mass", "effect"] = "effect"
    choose_on: LocalPath | None = None
    max_cost: float = 0.0025
    max_gender_loss: float = 0.1
    topn_per_layer: int = 300
    tau_min: float = 0.12
    global_budget: int = 3000
    dry_run: bool = False
    data: LocalPath | None = None
    text: LocalPath | None = None
    text_windows: int = 16
    mmlu: list[str] | Literal["all"] | None = None
    mmlu_shots: int = 5
    mmlu_data: LocalPath | None = None
    mmlu_limit: int | None = None
    controls: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k_heads", "layers_limit", "text_windows", "mmlu_limit", "controls")
        self.check_counts("topn_per_layer", "global_budget", minimum=0)
        check_nonnegative("--tau_min", self.tau_min)
        for name in ("max_cost", "max_gender_loss"):
            if not 0 < (share := getattr(self, name)) < 1:
                raise TamError(f"--{name} is a share between 0 and 1, not {share}.")
        if self.choose_on is not None and self.choose_by != "effect":
            raise TamError("--choose_on needs --choose_by effect.")
        if not self.mmlu and (self.mmlu_data or self.mmlu_limit):
            raise TamError("--mmlu_data and --mmlu_limit need subjects, such as --mmlu anatomy.")
        if [bool(x) for x in (self.cma_csv, self.sae_layers, self.plan)].count(True) != 1:
            raise TamError(
                "Give one of --cma_csv (the cma.csv that cma writes), --sae_layers and --plan."
            )
        if self.sae_layers and self.choose_by == "mass":
            raise TamError("--choose_by mass needs the heads of a --cma_csv, not --sae_layers.")
        if self.plan and self.dry_run:
            raise TamError("--dry_run writes a new plan, and --plan tests one. Give one of them.")
