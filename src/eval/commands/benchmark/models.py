"""The `models` suite: an extended model's speed and memory, beside its host and Self-Extend."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PhiConfig, PreTrainedModel

from eval.core.journal import Row
from eval.scoring.timing import Contender, take_turns
from eval.tasks.longcontext.baselines import baseline
from tam.attention.config import TorusConfig
from tam.hosts.context import known_offsets, trained_length
from tam.hosts.conversions import conversions, tori
from tam.hosts.extend import COLLAR_SHARE, extend, with_sectors
from tam.hosts.replace import replace_attention
from tam.hosts.sliding import global_layers, lift_window
from tam.support.errors import TamError

HOST, NEW_TOKENS = "untouched", 16
FAR_STEPS = {"extended": 1, "extended, a quarter far": 4}  # every so many KV heads read far
SECTORS = "12 sectors, half far"
PAIRS = (
    ("prompt_tokens_per_sec", "prompt_time_ratio"),
    ("decode_tokens_per_sec", "decode_time_ratio"),
    ("peak_memory_mb", "peak_memory_ratio"),
    ("cache_mb", "cache_ratio"),
)


def random_phi(device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """A model of phi-1_5's shape, which is `PhiConfig`'s default. Weights do not affect speed."""
    with device:
        return AutoModelForCausalLM.from_config(PhiConfig(), dtype=dtype).eval()


def contenders(
    host: PreTrainedModel, length: int, torus: TorusConfig
) -> dict[str, PreTrainedModel]:
    """They share the host's weights. A calibration costs the same, trained or not."""
    if conversions(host):
        raise TamError("--suite models extends the model itself. Give one with no converted layer.")
    length = max(length, 2 * (trained_length(host.config) or 0))
    calibrated = TorusConfig(depth=1, lambda_distance=0, calibrated=True, backend=torus.backend)
    period, extended = known_offsets(host.config), {}
    for name, step in FAR_STEPS.items():
        twin = _twin(host)
        lift_window(twin.config)
        replace_attention(
            twin,
            global_layers(host.config),
            replace(calibrated, period=period, exact_length=period),
        )
        extended[name] = extend(twin, length)
        _open_every(extended[name], step)
    same = next(iter(conversions(twin).values()))
    wider = replace(same, backend="sdpa", collar=int(COLLAR_SHARE * period))
    extended[SECTORS] = _with_sectors(host, length, wider)
    rival = _twin(host)
    baseline("self_extend", [same.gear, same.collar], host.config).apply(rival)
    return {HOST: host, "Self-Extend": rival, **extended}


def _with_sectors(host: PreTrainedModel, length: int, config: TorusConfig) -> PreTrainedModel:
    twin, layers = _twin(host), global_layers(host.config)
    lift_window(twin.config)
    for layer in layers:
        replace_attention(twin, [layer], with_sectors(config, 12, votes=layer == min(layers)))
    _open_every(twin, 2)
    return extend(twin, length)


def _open_every(model: PreTrainedModel, step: int) -> None:
    for core in tori(model).values():
        assert core.calibration is not None
        reach = core.calibration.reach.detach()
        reach.copy_(torch.arange(len(reach)) % step == 0)


def _twin(model: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})


@torch.no_grad()
def race_models(models: dict[str, PreTrainedModel], length: int, repeats: int) -> list[Row]:
    """A row for each model: the medians of its measures, and of their ratios to the host's."""
    host = models[HOST]
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(host.config.vocab_size, (1, length), generator=rng).to(host.device)
    # A GPU compiles and tunes its kernels for the length. A CPU only needs its weights paged in.
    race = partial(take_turns, {name: Contender(x) for name, x in models.items()}, with_peak=True)
    if race(ids[:, :8] if ids.is_cpu else ids, new_tokens=1)[HOST].peak_mb is None:
        raise TamError(f"--suite models cannot measure memory on {ids.device.type}.")
    turns: list[Any] = [race(ids, NEW_TOKENS) for _ in range(repeats)]
    rows = []
    for name in models:
        row: Row = {"length": length, "contender": name}
        for at, (own, ratio) in enumerate(PAIRS):
            costs = [(turn[name][at], turn[HOST][at]) for turn in turns]
            cost = median(ours for ours, _ in costs)
            row[own] = 1 / cost if own.endswith("per_sec") else cost
            row[ratio] = median(ours / hosts for ours, hosts in costs)
        rows.append(row)
    return rows
