"""Saving, finding and loading SAEs in the SAELens format."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tam.data.hub import hub_errors
from tam.hosts.sae import SAE
from tam.models.provenance import same_name
from tam.support.errors import TamError, first_line
from tam.support.files import atomic, check_format, read_json, write_json

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
REQUIRED = ("W_enc", "b_enc", "W_dec", "b_dec")
FORMAT_VERSION = 1
RELEASES = {  # its repository, a layer's folder there, and the model that it was trained on
    "gpt2-small-attn-out-v5-32k": (
        "jbloom/GPT2-Small-OAI-v5-32k-attn-out-SAEs",
        "v5_32k_layer_{}",
        "gpt2",
    ),
}


def save_sae(sae: SAE, folder: Path, layer: int, model_name: str) -> None:
    tensors = {name: x.detach().cpu().contiguous() for name, x in sae.tensors.items()}
    with atomic(folder / WEIGHTS) as temporary:
        save_file(tensors, temporary)
    config = {
        "architecture": "topk",
        "k": sae.k,
        "d_in": sae.W_dec.shape[1],
        "d_sae": sae.W_dec.shape[0],
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": sae.subtracts_b_dec,
        "normalize_activations": "layer_norm" if sae.layer_norm else "none",
        "rescale_acts_by_decoder_norm": sae.rescales,
        "reshape_activations": "none",
        "metadata": {
            "sae_lens_version": "6.0.0",  # tells SAELens which layout of this file to expect
            "tam_format_version": FORMAT_VERSION,
            "tam_made_on": dict(sae.made_on),
            "model_name": model_name,
            "hook_name": f"blocks.{layer}.hook_attn_out",
        },
    }
    write_json(folder / CONFIG, config)


def load_sae(source: str, layer: int, width: int, model_name: str | None = None) -> SAE:
    """Load a layer's SAE from a release name, a hub repository or a folder.

    An SAE that records only its model's name is refused unless that name is `model_name`.
    """
    if source in RELEASES and model_name and not same_name(RELEASES[source][2], model_name):
        raise TamError(
            f"--sae {source}, the default, is for {RELEASES[source][2]}, and its features mean "
            f"nothing in {model_name}. Train SAEs with configs/sae.yaml, and give them as --sae."
        )
    folder = _local(Path(source), layer) if Path(source).exists() else _downloaded(source, layer)
    config = read_json(folder / CONFIG)
    config = config | (config.get("metadata") or {})
    check_format(folder, config.get("tam_format_version", 1), FORMAT_VERSION)
    hook = config.get("hook_name") or config.get("hook_point") or ""
    if hook and hook != f"blocks.{layer}.hook_attn_out":
        raise TamError(f"{folder} is an SAE of {hook}, not of blocks.{layer}.hook_attn_out.")
    weights: dict[str, Any] = _weights(folder, width)
    trained_on, made_on = config.get("model_name"), config.get("tam_made_on") or {}
    if not made_on and trained_on and model_name and not same_name(trained_on, model_name):
        raise TamError(
            f"The SAE in {folder} was trained on {trained_on}, and its features mean nothing in "
            f"{model_name}. Train one with configs/sae.yaml, or correct model_name in {CONFIG}."
        )
    return SAE(**(_behaviour(config, folder) | weights), made_on=made_on)


def _weights(folder: Path, width: int) -> dict[str, Tensor | None]:
    try:
        tensors = {name: x.float() for name, x in load_file(folder / WEIGHTS).items()}
    except (OSError, SafetensorError) as error:
        raise TamError(f"Cannot read {folder / WEIGHTS} ({first_line(error)}).") from error
    if missing := set(REQUIRED) - tensors.keys():
        raise TamError(f"{folder / WEIGHTS} lacks {', '.join(sorted(missing))}.")
    if (found := tensors["W_dec"].shape[1]) != width:
        raise TamError(
            f"The SAE in {folder} has width {found}, and the model's attention output {width}. "
            "Use an SAE of this model, or train one with configs/sae.yaml."
        )
    if "scaling_factor" in tensors and not (tensors["scaling_factor"] == 1).all():
        raise TamError(f"{folder} has a fine-tuning scaling_factor, which is not supported.")
    return {name: tensors.get(name) for name in (*REQUIRED, "threshold")}


def _behaviour(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    architecture = config.get("architecture", "standard")
    # Old configs say "standard" for TopK too, and name it in the activation.
    named = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    activation = str(named).lower()
    normalization = config.get("normalize_activations") or "none"
    for name, value, known in (
        ("architecture", architecture, ("standard", "topk", "jumprelu")),
        ("activation", activation, ("relu", "topk")),
        ("normalize_activations", normalization, ("none", "layer_norm")),
    ):
        if value not in known:
            raise TamError(f"{folder / CONFIG}: {name} {value!r} is not one of {', '.join(known)}.")
    k = None
    if "topk" in (architecture, activation):
        k = config.get("k") or (config.get("activation_fn_kwargs") or {}).get("k")
        if not isinstance(k, int):
            raise TamError(f"{folder / CONFIG} is of a TopK SAE, but gives no k.")
    return {
        "k": k,
        "subtracts_b_dec": config.get("apply_b_dec_to_input", True),
        "layer_norm": normalization == "layer_norm",
        "rescales": config.get("rescale_acts_by_decoder_norm", False),
    }


def _names_layer(name: str, layer: int) -> bool:
    return re.search(rf"(layer|blocks)[_.-]?{layer}(?!\d)", name) is not None


def _folder_of_layer(folders: list[str], source: str | Path, layer: int) -> str:
    matches = [name for name in folders if name == "." or _names_layer(name, layer)]
    matches = [name for name in matches if "attn" in name] or matches
    if len(matches) != 1:
        raise TamError(
            f"--sae {source} must have one folder with a {CONFIG} for layer {layer}, such as "
            f"layer_{layer}. It has: {', '.join(matches or folders)[:200] or 'none'}. "
            "Train that layer's SAE, or lower --top_k_heads or --layers_limit."
        )
    return matches[0]


def _local(root: Path, layer: int) -> Path:
    folders = sorted(str(path.parent.relative_to(root)) for path in root.rglob(CONFIG))
    current = [name for name in folders if not name.startswith("earlier")]
    return root / _folder_of_layer(current, root, layer)


def _downloaded(source: str, layer: int) -> Path:
    if source not in RELEASES and (source.count("/") != 1 or source.startswith((".", "/"))):
        raise TamError(
            f"--sae {source} is no folder, hub repository or release ({', '.join(RELEASES)})."
        )
    with hub_errors(source, "--sae"):
        if source in RELEASES:
            repository, folder = RELEASES[source][0], RELEASES[source][1].format(layer)
        else:
            configs = [Path(name) for name in list_repo_files(source) if Path(name).name == CONFIG]
            folders = [path.parent.as_posix() for path in configs]
            repository, folder = source, _folder_of_layer(folders, source, layer)
        paths = [
            hf_hub_download(repository, Path(folder, name).as_posix()) for name in (CONFIG, WEIGHTS)
        ]
    return Path(paths[0]).parent
