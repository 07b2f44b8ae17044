"""The flags of `sfc`."""

from dataclasses import dataclass

from eval.core.settings import LocalPath, TaskSettings
from tam.support.errors import TamError, check_nonnegative


@dataclass(kw_only=True)
class SFCSettings(TaskSettings):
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

    cma_csv: LocalPath | None = None
    sae: LocalPath = "gpt2-small-attn-out-v5-32k"
    top_k_heads: int = 10
    layers_limit: int | None = None
    topn_per_layer: int = 300
    tau_min: float = 0.12
    global_budget: int = 3000
    dry_run: bool = False
    data: LocalPath | None = None
    text: LocalPath | None = None
    text_windows: int = 16
    controls: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k_heads", "layers_limit", "text_windows", "controls")
        self.check_counts("topn_per_layer", "global_budget", minimum=0)
        check_nonnegative("--tau_min", self.tau_min)
        if self.cma_csv is None:
            raise TamError(
                "--cma_csv is missing. Run cma first, and give the cma.csv that it writes."
            )
