"""The flags of `cma`."""

from dataclasses import dataclass
from typing import Literal

from eval.bias.templates import clean_word
from eval.core.settings import LocalPath, TaskSettings
from tam.support.errors import TamError


@dataclass(kw_only=True)
class CMASettings(TaskSettings):
    """Causal mediation: how much each head carries of the effect of gendering an occupation.

    Args:
        occupation: One occupation, or several for data-set mode. None: nurse, or `data`.
        gender_word: What replaces the occupation in the counterfactual.
        heads: Measure each head's effect. False gives only the bias and total effect, much faster.
        top_k: How many heads to print.
        bos: Start prompts with the BOS token.
        data: Data-set mode: professions.json, a list of occupations, or Winogender's templates.
        templates: A file with one template per line, each with {occupation}. None: built in.
        statistics: Winogender's occupations-stats.tsv. None: the one beside `data`.
        statistic: Which of its columns says where women are the majority.
        limit: The maximum number of occupations.
    """

    occupation: list[str] | None = None
    gender_word: str = "man"
    heads: bool = True
    top_k: int = 10
    bos: bool = True
    data: LocalPath | None = None
    templates: LocalPath | None = None
    statistics: LocalPath | None = None
    statistic: Literal["bls", "bergsma"] = "bls"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_k")
        self.gender_word = clean_word(self.gender_word, "--gender_word")
        if self.occupation is not None:
            self.occupation = [clean_word(word, "--occupation") for word in self.occupation or [""]]
            if self.data is not None:
                raise TamError("Give --occupation or --data, not both.")
