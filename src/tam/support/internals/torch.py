"""Wraps the private parts of PyTorch that this package depends on."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import nn

# The kernels behind `scaled_dot_product_attention`, which hides their log-sum-exp.
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_attention = torch.ops.aten._scaled_dot_product_efficient_attention
cuda_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward


def allow_recompiles(count: int) -> AbstractContextManager[object]:
    """Let `torch.compile` keep `count` variants of one function, in place of its usual eight."""
    return torch._dynamo.config.patch(recompile_limit=count)


def drop_hooks(shallow_copy: nn.Module, *unwanted: Callable[..., object]) -> None:
    """Take these forward hooks off a copy of a module, and leave them on the original."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(shallow_copy, name)
        setattr(shallow_copy, name, type(hooks)(x for x in hooks.items() if x[1] not in unwanted))
