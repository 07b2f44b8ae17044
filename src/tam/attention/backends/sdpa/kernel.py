"""The fused kernels behind PyTorch's SDPA, called directly for their log-sum-exp (LSE).

`scaled_dot_product_attention` hides the LSE. Without it, laps could not be merged, and backward
would have to keep every tile's bias or compute the forward pass again.

Here q is (B, G, S, T, W): S sets of T queries that share the keys k and values v, (B, G, K, W).
The bias is (B or 1, S, T, K), with any strides, or None. The LSE is (B, G, S, T); it is meaningless
in a row whose bias is all −∞.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.support.internals import torch as kernels

ALIGNMENT = 8  # CUDA reads rows of q, k, v and the bias in 16-byte words
LSE_ALIGNMENT = 32


def exists_for(q: Tensor) -> bool:
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float64)


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    (heads,), k, v, bias = _four_dimensional([q], k, v, bias)
    out, lse = by_head(heads, k, v, bias, scale)
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])


def by_head(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The kernel in its own shapes: q is (B, H, T, W), and the bias (B or 1, H or 1, T, K)."""
    q, k, v = map(_dense_rows, (q, k, v))
    if q.is_cpu:
        return kernels.cpu_attention(q, k, v, attn_mask=bias, scale=scale)
    out, lse, _, _ = kernels.cuda_attention(
        *map(_aligned, (q, k, v)), _cuda_bias(bias, q), True, scale=scale
    )
    return out[..., : q.shape[-1]], lse[..., : q.shape[2]]


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """These keys' share of the gradients, given the output and LSE over all keys."""
    q_shape, k_shape = q.shape, k.shape
    (grad, q, out), k, v, bias = _four_dimensional([grad, q, out], k, v, bias)
    lse = lse.reshape(q.shape[:-1])
    if q.is_cpu:
        dq, dk, dv = kernels.cpu_attention_backward(
            grad, q, k, v, out, lse, 0.0, False, attn_mask=bias, scale=scale
        )
    else:
        lse = F.pad(lse, (0, -lse.shape[-1] % LSE_ALIGNMENT), value=torch.inf).contiguous()
        # The kernel assumes that the output lies token by token, as its own does.
        grad, out = (_aligned(x).transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
        no_seed = torch.zeros((), dtype=torch.long)
        grads = kernels.cuda_attention_backward(
            grad, *map(_aligned, (q, k, v)), _cuda_bias(bias, q), out, lse,
            no_seed, no_seed, 0.0, [True, True, True, False], scale=scale,
        )  # fmt: skip
        dq, dk, dv = (x[..., : q_shape[-1]] for x in grads[:3])
    return dq.reshape(q_shape), dk.reshape(k_shape), dv.reshape(k_shape)


def _four_dimensional(
    like_q: list[Tensor], k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[list[Tensor], Tensor, Tensor, Tensor | None]:
    like_q, k, v = [_dense_rows(x) for x in like_q], _dense_rows(k), _dense_rows(v)
    if bias is None:
        return [x.flatten(2, 3) for x in like_q], k, v, None
    if k.is_cpu and bias.shape[0] == 1:
        # The sets become grouped heads, so the bias stays a view however its rows overlap.
        k, v = (x.reshape(-1, 1, *x.shape[2:]) for x in (k, v))
        return [x.flatten(0, 1) for x in like_q], k, v, bias
    return [x.flatten(2, 3) for x in like_q], k, v, bias.flatten(1, 2)[:, None]


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy padded with zero columns, whose every row starts on a word."""
    if not any(n % ALIGNMENT for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])):
        return x
    padded = x.new_zeros(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % ALIGNMENT)
    padded[..., : x.shape[-1]] = x
    return padded


def _cuda_bias(bias: Tensor | None, q: Tensor) -> Tensor | None:
    if bias is None:
        return None
    return _aligned(bias.to(q.dtype))[..., : bias.shape[-1]].expand(*q.shape[:-1], -1)
