"""A sparse autoencoder (SAE) of an attention output."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tam.support.digests import digest


@dataclass(frozen=True)
class SAE:
    W_enc: Tensor  # (width, features)
    b_enc: Tensor
    W_dec: Tensor  # (features, width)
    b_dec: Tensor
    k: int | None = None  # None: ReLU alone
    threshold: Tensor | None = None  # JumpReLU
    subtracts_b_dec: bool = True
    layer_norm: bool = False
    rescales: bool = False  # activations are in units of their decoder vector's length
    made_on: Mapping[str, str] = field(default_factory=dict)  # the identity of its model

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def fingerprint(self) -> str:
        return digest(self.tensors.items())[:16]

    def to(self, device: torch.device) -> "SAE":
        moved: dict[str, Any] = {name: x.to(device) for name, x in self.tensors.items()}
        return replace(self, **moved)

    def preactivations(self, x: Tensor) -> Tensor:
        if self.layer_norm:
            x = (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5)
        pre = (x - self.b_dec if self.subtracts_b_dec else x) @ self.W_enc + self.b_enc
        return pre * self.W_dec.norm(dim=-1) if self.rescales else pre

    def encode(self, x: Tensor) -> Tensor:
        pre = self.preactivations(x)
        if self.k is not None:
            top = pre.topk(self.k)
            return torch.zeros_like(pre).scatter(-1, top.indices, top.values.relu())
        return pre.relu() if self.threshold is None else pre.relu() * (pre > self.threshold)

    def contribution(self, x: Tensor, features: Tensor) -> Tensor:
        """Return what these features add to the reconstruction of `x`, in the units of `x`."""
        return self._amounts(x)[..., features] @ self.W_dec[features]

    def along(self, x: Tensor, direction: Tensor) -> Tensor:
        """Return (…, features): each feature's contribution, dotted with `direction`."""
        return self._amounts(x) * (direction @ self.W_dec.T)

    def _amounts(self, x: Tensor) -> Tensor:
        """Return the coefficient of each decoder vector in the reconstruction of `x`."""
        amounts = self.encode(x) / self.W_dec.norm(dim=-1) if self.rescales else self.encode(x)
        return amounts * x.std(-1, keepdim=True) if self.layer_norm else amounts
