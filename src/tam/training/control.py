"""The control of a run: ordinary attention with as many trained parameters as the torus."""

from dataclasses import replace

import torch

from tam.attention.config import ORDINARY, TorusConfig, platter_width, resolve
from tam.attention.rotary import usual_frequencies
from tam.attention.torus import Torus
from tam.hosts.architectures import Heads


def control_of(config: TorusConfig, heads: Heads) -> TorusConfig:
    width = platter_width(config, heads.kv, heads.width)
    with torch.random.fork_rng(devices=[]):
        torus = Torus(resolve(config), width, usual_frequencies(width // 2), heads[:2])
    count = sum(parameter.numel() for parameter in torus.parameters())
    return replace(ORDINARY, head_scales=count)
