"""What backends need around kernels whose log-sum-exp (LSE) has no gradient, and may be −∞."""

import torch
from torch import Tensor


def merge(outputs: Tensor, lses: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Merge `outputs` (…, W) with `lses` (…) along `dim` ≥ 0. An LSE of −∞ means no keys."""
    total = lses.logsumexp(dim, keepdim=True)
    shares = (lses - total.masked_fill(total.isneginf(), 0)).exp()
    return (outputs * shares[..., None]).sum(dim), total.squeeze(dim)


def merge_two(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge two (output, LSE) pairs, in the precision of the LSE."""
    total = torch.logaddexp(a[1], b[1])
    share = (b[1] - total.masked_fill(total.isneginf(), 0)).exp()
    return torch.lerp(a[0].to(total.dtype), b[0].to(total.dtype), share[..., None]), total


def for_backward(lse: Tensor) -> Tensor:
    """Kernels compute weights as exp(score − LSE), so a query that saw nothing needs +∞."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def carrying(out: Tensor, grad: Tensor, lse_grad: Tensor) -> Tensor:
    """What to give a kernel's backward as its output, so that the LSE's gradient counts too.

    A score's gradient is weight · (grad · value − grad · out + lse_grad). Kernels lack the last
    term, and read `out` for the middle one alone, so `out` can carry both. In a merge lse_grad is
    linear in grad, which keeps the quotient bounded.
    """
    wide = grad.double()
    along = lse_grad[..., None] / wide.square().sum(-1, keepdim=True).clamp(min=1e-300)
    return (out - along * wide).to(out.dtype)
