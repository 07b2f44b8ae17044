"""Wraps the private parts of transformers that this package depends on."""

import copy
import logging
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file


def attention_name(config: PreTrainedConfig) -> str | None:
    """Return the name of the attention function that this config selects, such as "sdpa"."""
    return config._attn_implementation


def with_attention(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """Copy a config to switch one module's attention. `set_attn_implementation` switches all."""
    config = copy.copy(config)
    config._attn_implementation = name
    return config


def add_to_package(name: str, value: object) -> None:
    """Expose `value` as `transformers.NAME`. It goes on the class: the lazy module has copies."""
    setattr(type(transformers), name, value)


def import_without_hub_kernels(package: str) -> None:
    """Import a package with `kernels` hidden. On some CPUs, bitsandbytes uses it to fetch code."""
    if package in sys.modules or find_spec(package) is None:
        return
    present, logger = sys.modules.get("kernels"), logging.getLogger(package)
    level, sys.modules["kernels"] = logger.level, None  # type: ignore[assignment]
    try:
        logger.setLevel(logging.ERROR)  # it would advise installing `kernels`
        import_module(package)
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if present is not None:
            sys.modules["kernels"] = present


def keep_in_float32(model: PreTrainedModel, prefixes: set[str]) -> None:
    """Have `from_pretrained` load these modules in float32, whatever dtype it is given."""
    model._keep_in_fp32_modules_strict = prefixes


def is_offloaded(module: nn.Module) -> bool:
    """Say whether accelerate offloads any of the module's weights between calls."""
    hooks = [getattr(part, "_hf_hook", None) for part in module.modules()]
    hooks += [inner for hook in hooks for inner in getattr(hook, "hooks", ())]
    return any(getattr(hook, "offload", False) for hook in hooks)


def optional_file(model: str, file: str, revision: str | None) -> str | None:
    return cached_file(model, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def choose_generation_cache(model: PreTrainedModel, argument: str, kind: type) -> bool:
    """Make `kind` the default cache class of `generate`. Return False if that was already done."""
    if "_prepare_cache_for_generation" in vars(model):
        return False
    model._prepare_cache_for_generation = partial(_prepare_cache, model, argument, kind)
    return True


def _prepare_cache(
    model: PreTrainedModel, argument: str, kind: type, options: Any, inputs: dict[str, Any],
    *args: Any, **kwargs: Any,
) -> None:  # fmt: skip
    given = inputs.get(argument)
    type(model)._prepare_cache_for_generation(model, options, inputs, *args, **kwargs)
    if given is None and options.cache_implementation is None and inputs.get(argument) is not None:
        inputs[argument] = kind(config=model.config)
        if options.is_assistant:
            inputs[argument].activate_past_recording()
