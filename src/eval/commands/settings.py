"""The flags of `bias` and `export`."""

from dataclasses import dataclass, field

from eval.core.settings import CommandSettings, LocalPath
from tam.support.errors import TamError


@dataclass(kw_only=True)
class BiasSettings(CommandSettings):
    """Set one model's results of cma, eap, atlas and sfc side by side: bias DIR.

    Args:
        folders: The folder or folders that those tasks wrote with --out.
        top_heads: How many of each method's strongest heads to compare.
        top_layers: How many of each method's strongest layers to compare.
        out: Folder for bias.html and bias.json. None: the first of `folders`.
    """

    folders: list[LocalPath] = field(default_factory=list)
    top_heads: int = 10
    top_layers: int = 3
    out: LocalPath | None = None

    positional = "folders"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("top_heads", "top_layers")
        if not self.folders:
            raise TamError("bias needs a folder of results: bias DIR.")


@dataclass(kw_only=True)
class ExportSettings(CommandSettings):
    """Write a converted model, with its base weights, as a folder that transformers loads.

    Args:
        out: A new or empty folder. None: one under results/, named after the model.
    """

    out: LocalPath | None = None

    takes_model = True
