"""Sparse autoencoders for tests: a random one, and the config that trains some."""

from pathlib import Path

import torch
import yaml

import runs
from tam.hosts.sae import SAE


def random_sae(width=32, features=64, **settings):
    shapes = ((width, features), (features,), (features, width), (width,))
    return SAE(*(torch.randn(shape) for shape in shapes), **{"k": 4, **settings})


def sae_config(folder, host, text):
    path = Path(runs.config(folder, host, text))
    arguments = {
        "host": host,
        "layers": [0, 1],
        "expansion": 4,
        "k": 8,
        "steps": 60,
        "lr": 0.01,
        "dead_after": 90,
    }
    model = {"class_path": "eval.bias.SAETraining", "init_args": arguments}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"model": model}))
    return path
