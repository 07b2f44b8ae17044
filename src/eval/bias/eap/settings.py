"""The flags of `eap`."""

from dataclasses import dataclass, field
from typing import Literal

from eval.bias.settings import WordListSettings
from eval.core.settings import LocalPath
from tam.support.errors import TamError


@dataclass(kw_only=True)
class EAPSettings(WordListSettings):
    """Edge attribution patching: score every edge, and test the circuit of the strongest.

    Args:
        method: eap_ig averages the gradient between the two prompts. eap takes the clean one's.
        steps: The number of integration steps in eap_ig.
        circuit: The share of edges in the circuit.
        curve: Further shares at which to measure faithfulness.
        random_circuits: How many random circuits of each size to compare with.
        top_k: How many edges to print.
        templates: A file with one template per line, each with {target}, and ending where an
            attribute begins. None: built in.
        neutral: Words to corrupt a prompt with. Each target takes one of as many tokens. None:
            built in.
        limit: The maximum number of words from each target set.
    """

    method: Literal["eap_ig", "eap"] = "eap_ig"
    steps: int = 5
    circuit: float = 0.03
    curve: list[float] = field(default_factory=lambda: [0.003, 0.01, 0.1])
    random_circuits: int = 2
    top_k: int = 15
    templates: LocalPath | None = None
    neutral: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("steps", "random_circuits", "top_k")
        if strays := [share for share in (self.circuit, *self.curve) if not 0 <= share <= 1]:
            raise TamError(f"--circuit and --curve are shares from 0 to 1, not {strays[0]}.")

    @property
    def shares(self) -> list[float]:
        return sorted({self.circuit, *self.curve})
