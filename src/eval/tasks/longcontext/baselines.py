"""Training-free context extension baselines: Self-Extend, sliding window, YaRN, dynamic NTK."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from tam.attention.config import TorusConfig
from tam.hosts.architectures import architecture_of
from tam.hosts.context import known_offsets
from tam.hosts.extend import ANCHORS
from tam.hosts.replace import replace_attention
from tam.hosts.rotary import FULL, is_dynamic, schemes
from tam.hosts.sliding import global_layers, lift_window
from tam.models.lengths import vouch_for_length
from tam.support.errors import MAX_LENGTH, TamError, check_whole


class Baseline(NamedTuple):
    length: int  # the longest input that it is meant for
    torus: TorusConfig | None = None
    rotary: dict[str, Any] | None = None

    def apply(self, model: PreTrainedModel) -> None:
        config, name = model.config, str(architecture_of(model.config).rotary)
        trained = known_offsets(config)
        lift_window(config)
        if self.torus is not None:
            replace_attention(model, global_layers(config), self.torus)
        if self.rotary is not None:
            schemes(config)[FULL].update(self.rotary)
            config.max_position_embeddings = trained  # dynamic scaling starts there
            scaled = type(getattr(model.base_model, name))(copy.deepcopy(config))
            setattr(model.base_model, name, scaled.to(model.device))
        vouch_for_length(model, self.length)


def baseline(flag: str, value: Any, host: PreTrainedConfig) -> Baseline:
    """Build the baseline that a flag such as `yarn` asks for, from the config alone."""
    if architecture_of(host, f"--{flag}").rotary is None or is_dynamic(host):
        raise TamError(f"--{flag} needs a model with fixed rotary frequencies.")
    trained = known_offsets(host)
    if flag == "self_extend":
        return _self_extend(value, trained)
    if flag == "sliding_window":
        return _sliding_window(value, trained)
    if schemes(host).get(FULL, {}).get("rope_type") != "default":
        raise TamError(f"--{flag} needs a model whose rotary frequencies are not scaled already.")
    if not 1 < value <= MAX_LENGTH / trained:
        raise TamError(
            f"--{flag} must be above 1 and at most {MAX_LENGTH // trained}, not {value}."
        )
    yarn = {"rope_type": "yarn", "original_max_position_embeddings": trained}
    scheme = yarn if flag == "yarn" else {"rope_type": "dynamic"}
    return Baseline(int(value * trained), rotary={**scheme, "factor": float(value)})


def _self_extend(numbers: Sequence[int], trained: int) -> Baseline:
    """Build Self-Extend (Jin et al. 2024): grouped positions, with no wrap and no sinks."""
    if len(numbers) != 2:
        raise TamError(f"--self_extend takes GROUP,WINDOW such as 4,512, not {numbers}.")
    group, window = numbers
    check_whole("--self_extend's group", group)
    _check_window("--self_extend's window", window, trained)
    # The longest input whose largest offset is still one that the model was trained on.
    return Baseline((trained - window + window // group) * group, _line(collar=window, gear=group))


def _sliding_window(window: int, trained: int) -> Baseline:
    """Build a local window with attention sinks (StreamingLLM, LM-Infinite).

    An unbounded group size holds the sinks just behind the window, at an offset the model knows.
    """
    _check_window("--sliding_window", window, trained)
    torus = _line(collar=window, window_size=window - 1, gear=MAX_LENGTH, anchors=ANCHORS)
    return Baseline(MAX_LENGTH, torus)


def _line(**settings: Any) -> TorusConfig:
    return TorusConfig(depth=1, lambda_distance=0, wrap=False, **settings)


def _check_window(name: str, window: int, trained: int) -> None:
    check_whole(name, window)
    if window >= trained:
        raise TamError(f"{name} must be below {trained}, not {window}.")
