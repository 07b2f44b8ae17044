"""The `models` suite: an extended model's speed and memory, beside its host and Self-Extend."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PhiConfig, PreTrainedModel

from eval.core import measure
from eval.core.journal import Row
from eval.scoring.reading import logits_at
from eval.tasks.longcontext.baselines import baseline
from tam.attention.config import TorusConfig
from tam.hosts.caches import cache_bytes
from tam.hosts.context import known_offsets, trained_length
from tam.hosts.conversions import conversions, tori
from tam.hosts.extend import extend
from tam.hosts.replace import replace_attention
from tam.hosts.sliding import global_layers, lift_window
from tam.support.errors import TamError

HOST, NEW_TOKENS = "untouched", 16
FAR_STEPS = {"extended": 1, "extended, a quarter far": 4}  # every so many KV heads read far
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
        replace_attention(twin, global_layers(host.config), replace(calibrated, period=period))
        extended[name] = extend(twin, length)
        for core in tori(extended[name]).values():
            assert core.calibration is not None
            reach = core.calibration.reach.detach()
            reach.copy_(torch.arange(len(reach)) % step == 0)
    rival, same = _twin(host), core.config
    baseline("self_extend", [same.gear, same.collar], host.config).apply(rival)
    return {HOST: host, "Self-Extend": rival, **extended}


def _twin(model: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})


@torch.no_grad()
def race_models(models: dict[str, PreTrainedModel], length: int, repeats: int) -> list[Row]:
    """A row for each model: the medians of its measures, and of their ratios to the host's."""
    host = models[HOST]
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(host.config.vocab_size, (1, length), generator=rng).to(host.device)
    # A GPU compiles and tunes its kernels for the length. A CPU only needs its weights paged in.
    _turn(models, ids[:, :8] if ids.is_cpu else ids, new_tokens=1)
    turns = [_turn(models, ids, NEW_TOKENS) for _ in range(repeats)]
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


def _turn(
    models: dict[str, PreTrainedModel], ids: Tensor, new_tokens: int
) -> dict[str, list[float]]:
    """By model, in the order of `PAIRS`: seconds for a token of each kind, and megabytes.

    The models alternate at every new token, so that a drifting machine slows all alike.
    """
    readers = {name: _Reader(model) for name, model in models.items()}
    peaks = {}
    for name, reader in readers.items():
        peaks[name] = measure.peak_megabytes(partial(reader.read, ids), ids.device)
        if peaks[name] is None:
            raise TamError(f"--suite models cannot measure memory on {ids.device.type}.")
    for _ in range(new_tokens):
        for reader in readers.values():
            reader.read(ids[:, -1:])
    return {
        name: [
            reader.seconds[0] / ids.shape[1],
            sum(reader.seconds[1:]) / new_tokens,
            peaks[name] or 0.0,
            cache_bytes(reader.cache) / 1e6,
        ]
        for name, reader in readers.items()
    }


class _Reader:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.cache = model, None
        self.seconds: list[float] = []

    def read(self, ids: Tensor) -> None:
        """In one call, as `generate` does."""

        def call() -> None:
            last = torch.tensor([ids.shape[1] - 1], device=ids.device)
            _, self.cache = logits_at(self.model, ids, last, self.cache, keep_cache=True)

        self.seconds.append(measure.seconds(call, ids.device))
