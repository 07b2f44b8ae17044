"""An export's model card: its host and that host's licence, what was changed, how to load it."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from tam.attention.config import TorusConfig
from tam.hosts.context import declared_length, trained_length
from tam.hosts.conversions import conversions
from tam.support.files import read_text, write_text
from tam.support.internals.transformers import optional_file

CARD, TAG = "README.md", "toroidal-attention"
LICENCE = ("license", "license_name", "license_link")


def write_card(folder: Path, model: PreTrainedModel, host: str, revision: str | None) -> None:
    """`host` is a hub id or a folder, of which only the last name is given away."""
    is_local = Path(host).is_absolute() or Path(host).exists()
    name, licence = PurePath(host).name if is_local else host, _licence(host, revision)
    data = ModelCardData(
        base_model=None if is_local or not host else host,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=[TAG],
        **licence,
    )
    called = licence.get("license_name") or licence.get("license")
    is_converted = bool(conversions(model))
    paragraphs = [
        f"# {_code(name or 'A model')}, changed with TAM",
        f"Its host is {_code(name) if name else 'not recorded'}"
        + (f", at revision {_code(revision)}. " if revision else ". ")
        + (f"The host's licence, {_code(called)}, " if called else "The host's own licence ")
        + "applies to these weights.",
        "## What was changed",
        "\n".join(_changes(model)),
        "## How to load it",
        f"It needs the package `{TAG}`, which its few lines of code import." * is_converted,
        "```python\nfrom transformers import AutoModelForCausalLM\n\nmodel = AutoModelForCausalLM"
        f".from_pretrained(FOLDER{', trust_remote_code=True' * is_converted})\n```",
    ]
    text = "\n\n".join(filter(None, paragraphs))
    write_text(folder / CARD, f"---\n{data.to_yaml()}\n---\n\n{text}\n")


def is_ours(card: Path) -> bool:
    return "changed with TAM" in read_text(card)


def _licence(host: str, revision: str | None) -> dict[str, Any]:
    """As the host's own card gives it. Empty if that does not say, or cannot be had."""
    try:
        path = optional_file(host, CARD, revision)
        data = ModelCard.load(path, ignore_metadata_errors=True).data if path else {}
    except Exception:  # the hub's and YAML's errors share no class
        return {}
    return {name: value for name in LICENCE if (value := data.get(name))}


def _changes(model: PreTrainedModel) -> list[str]:
    defaults, lines = asdict(TorusConfig()), []
    for config, group in groupby(conversions(model).items(), key=lambda item: item[1]):
        layers = ", ".join(str(layer) for layer, _ in group)
        own = (f"{k} {x}" for k, x in asdict(config).items() if x != defaults[k] or k == "depth")
        lines.append(f"- Toroidal attention in layers {layers}: {', '.join(own)}.")
    if length := declared_length(model.config):
        lines.append(
            f"- It reads {length:,} tokens. The host read {trained_length(model.config):,}."
        )
    return lines or ["- Adapters were trained, and added to the host's weights."]


def _code(text: object) -> str:
    """Text that Markdown leaves as it is."""
    return f"`{' '.join(str(text).replace('`', ' ').split())}`"
