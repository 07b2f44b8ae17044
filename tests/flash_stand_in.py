"""The two operators of flash-attn 2.8 that we call, in plain PyTorch, with their quirks.

`test_gpu.py` holds this to the real package. Nothing here is differentiable by autograd.
"""

import torch


def _scores(q, k, scale, causal, left, right, slopes):
    assert q.dtype == k.dtype, "query and key must have the same dtype"
    assert q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported"
    assert q.shape[-1] % 8 == 0, "head_size must be a multiple of 8"
    assert q.shape[-1] <= 256, "head dimension is at most 256"
    (_, n_q, heads, _), n_k = q.shape, k.shape[1]
    left, right = (-1 if side >= n_k else side for side in (left, right))
    right = 0 if causal else right
    column = torch.arange(n_k, device=q.device)
    offset = torch.arange(n_k - n_q, n_k, device=q.device)[:, None] - column  # bottom-right
    scores = torch.einsum("bihe,bjhe->bhij", q.float(), _per_query_head(k, heads)) * scale
    if slopes is not None:
        assert slopes.dtype == torch.float32
        assert slopes.shape == (heads,)
        causal_kernel = left < 0 and right == 0  # the same softmax, but another LSE
        scores = scores + slopes[:, None, None] * (column if causal_kernel else -offset.abs())
    if left >= 0 or right >= 0:
        left, right = (n_k if side < 0 else side for side in (left, right))
        scores = scores.masked_fill((offset > left) | (-offset > right), -torch.inf)
    return scores


def _per_query_head(x, heads):
    return x.float().repeat_interleave(heads // x.shape[2], dim=2)


def _kept(weights, dropout_p, rng_state):
    if not dropout_p:
        return 1.0
    noise = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(rng_state[0])))
    return (noise >= dropout_p) / (1 - dropout_p)


@torch.no_grad()
def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax,
):  # fmt: skip
    scores = _scores(q, k, softmax_scale, causal, window_size_left, window_size_right, alibi_slopes)
    lse = scores.logsumexp(-1)
    lse = lse.masked_fill(lse.isneginf(), torch.inf)
    rng_state = torch.randint(2**31, (2,)) if dropout_p else torch.zeros(2, dtype=torch.long)
    weights = (scores - lse[..., None]).exp() * _kept(scores, dropout_p, rng_state)
    out = torch.einsum("bhij,bjhe->bihe", weights, _per_query_head(v, q.shape[2]))
    return out.to(q.dtype), lse, torch.empty(0), rng_state


@torch.no_grad()
def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal,
    window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    assert softmax_lse.is_contiguous(), "the kernel reads the LSE by a bare pointer"
    assert out.dtype == dout.dtype == q.dtype
    heads, dout = q.shape[2], dout.float()
    scores = _scores(q, k, softmax_scale, causal, window_size_left, window_size_right, alibi_slopes)
    weights, kept = (scores - softmax_lse[..., None]).exp(), _kept(scores, dropout_p, rng_state)
    delta = (dout * out.float()).sum(-1).mT
    d_weights = torch.einsum("bihe,bjhe->bhij", dout, _per_query_head(v, heads)) * kept
    d_scores = weights * (d_weights - delta[..., None]) * softmax_scale
    dq.copy_(torch.einsum("bhij,bjhe->bihe", d_scores, _per_query_head(k, heads)))
    for target, by_pair, by_query in ((dk, d_scores, q.float()), (dv, weights * kept, dout)):
        by_head = torch.einsum("bhij,bihe->bjhe", by_pair, by_query)
        target.copy_(by_head.unflatten(2, (k.shape[2], -1)).sum(3))
    return delta
