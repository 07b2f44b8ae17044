"""The flags of `bias`, `chat` and `export`."""

from dataclasses import dataclass, field

from eval.core.settings import CommandSettings, LocalPath
from tam.support.errors import TamError, check_nonnegative, check_whole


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
class ChatSettings(CommandSettings):
    """Chat with a model or checkpoint. Ctrl-C or the end of input leaves.

    Args:
        system: A system prompt. It is always sent.
        history: Send earlier turns too. False makes each turn independent.
        window: How many recent messages to send at most, counting the new one.
        max_new_tokens: The longest reply, in tokens. At most half of `max_length` is used.
        max_length: The token limit of messages plus reply. None: the model's context length.
        temperature: 0 always takes the likeliest token.
        seed: Seed of the sampling.
    """

    system: str | None = None
    history: bool = True
    window: int = 10
    max_new_tokens: int = 256
    max_length: int | None = None
    temperature: float = 0.0
    seed: int = 0

    takes_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("window", "max_new_tokens")
        self.check_counts("max_length", minimum=2)
        check_whole("--seed", self.seed, 0)
        check_nonnegative("--temperature", self.temperature)


@dataclass(kw_only=True)
class ExportSettings(CommandSettings):
    """Write a converted model, with its base weights, as a folder that transformers loads.

    Args:
        out: A new or empty folder. None: one under results/, named after the model.
    """

    out: LocalPath | None = None

    takes_model = True
