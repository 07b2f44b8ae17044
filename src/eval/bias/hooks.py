"""Hooks that read and edit activations in any supported architecture, converted or not."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tam.hosts.architectures import architecture_of, attention_of, blocks_of, heads_of
from tam.hosts.replace import torus_at
from tam.models.packed import PackedLinear
from tam.support.errors import TamError

# A hook takes a tensor, and returns a replacement or None to leave it unchanged.
Hook = Callable[[Tensor], Tensor | None]


class Hooks(ExitStack):
    """A set of hooks that last for a `with` block, and are removed however it ends."""

    def __init__(self, model: PreTrainedModel, purpose: str = "Reading a model's heads") -> None:
        super().__init__()
        self.model, self.names = model, architecture_of(model.config, purpose)
        self.blocks, self.heads = blocks_of(model), heads_of(model.config)

    def part(self, layer: int, role: str) -> nn.Module:
        """Return a block's `attention` or `mlp` module."""
        return getattr(self.blocks[layer], getattr(self.names, role))

    def norm(self, layer: int, role: str) -> nn.Module | None:
        """Return the norm of `attention`, `mlp`, `attention_output` or `mlp_output`, if any."""
        name = getattr(self.names, f"{role}_norm")
        return getattr(self.blocks[layer], name) if name else None

    def output_projection(self, layer: int) -> nn.Module:
        return getattr(attention_of(self.model, layer), self.names.output)

    def before(self, module: nn.Module, hook: Hook) -> None:
        """Hook the hidden states that a module takes as input."""

        def wrapper(_: nn.Module, args: Any, kwargs: Any) -> Any:
            if (new := hook(args[0] if args else kwargs["hidden_states"])) is None:
                return None
            return ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

        self.enter_context(module.register_forward_pre_hook(wrapper, with_kwargs=True))

    def after(self, module: nn.Module, hook: Hook) -> None:
        """Hook the tensor that a module returns, or the first one if it returns several."""

        def wrapper(_: nn.Module, _args: Any, out: Any) -> Any:
            if not isinstance(out, tuple):
                return hook(out)
            return None if (new := hook(out[0])) is None else (new, *out[1:])

        self.enter_context(module.register_forward_hook(wrapper))

    def head_outputs(self, layer: int, hook: Hook) -> None:
        """Hook (B, N, H, E) before the output projection, and after a converted layer's fusion."""

        def by_head(x: Tensor) -> Tensor | None:
            new = hook(x.unflatten(-1, (self.heads.query, -1)))
            return None if new is None else new.flatten(-2)

        self.before(self.output_projection(layer), by_head)

    def sublayer_input(self, layer: int, role: str, hook: Hook) -> None:
        """Hook the residual stream (B, N, width) entering `attention` or `mlp`, before any norm."""
        self.before(self.norm(layer, role) or self.part(layer, role), hook)

    def attention_output(self, layer: int, hook: Hook) -> None:
        """Hook the attention's output (B, N, width), after the output projection."""
        self.after(self.output_projection(layer), hook)

    def mlp_output(self, layer: int, hook: Hook) -> None:
        """Hook what the MLP adds to the residual stream (B, N, width), before `residual_scale`."""
        self.after(self.norm(layer, "mlp_output") or self.part(layer, "mlp"), hook)

    def attention_weights(self, layer: int, hook: Hook) -> None:
        """Hook the float32 softmax weights (B, H, Nq, D, Nk). D is 1 in an ordinary layer."""
        torus = self.enter_context(torus_at(self.model, layer))
        earlier = torus.weights_hook

        def edit(stacked: Tensor) -> Tensor:
            stacked = stacked if earlier is None else earlier(stacked)
            new = hook(stacked.flatten(1, 3))
            return stacked if new is None else new.reshape(stacked.shape)

        self.callback(setattr, torus, "weights_hook", earlier)
        torus.weights_hook = edit


def matrix_of(projection: Any) -> Tensor:
    """Return a projection's weights as (inputs, outputs), however the layer stores them."""
    weight = projection.weight.detach()
    is_linear = isinstance(projection, Conv1D | nn.Linear | PackedLinear)
    is_plain = is_linear and "forward" not in vars(projection)
    if weight.is_floating_point() and is_plain:
        return weight if isinstance(projection, Conv1D) else weight.T
    with torch.no_grad():  # quantised, or with an adapter: ask the layer itself, past any hook
        dtype = weight.dtype if weight.is_floating_point() else None
        basis = torch.eye(projection.in_features, device=weight.device, dtype=dtype)
        return projection.forward(basis) - projection.forward(torch.zeros_like(basis[:1]))


def finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise TamError(
            f"The model's {what} are not finite, and give no score. Try --dtype float32."
        )
    return values
