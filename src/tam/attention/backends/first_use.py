"""A GPU backend's first use on a device: it must agree with `chunked` in all that it claims."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from tam.attention.geometry.problem import Correction, Distant, Problem, StoredKeys
from tam.attention.geometry.ring import Ring
from tam.attention.registry import BACKENDS, Backend, require
from tam.support.errors import TamError

Run = Callable[[Problem, Backend], Tensor]

TOLERANCE = 0.03
passed: set[tuple[Backend, torch.device, torch.dtype]] = set()


class BackendError(TamError, RuntimeError):
    """A backend's results cannot be trusted here."""


@torch.compiler.disable
def check(name: Backend, run: Run, device: torch.device, dtype: torch.dtype) -> None:
    if (name, device, dtype) in passed:
        return
    require(name, device, dtype)

    def errors() -> dict[str, float]:
        problems = _problems(device, dtype, BACKENDS[name].takes_any_mask)
        return {feature: _error(run, name, problem) for feature, problem in problems}

    # A new thread is free of the caller's no_grad, autocast and checkpointing hooks.
    with ThreadPoolExecutor(1) as thread:
        feature, error = max(thread.submit(errors).result().items(), key=lambda item: item[1])
    if error > TOLERANCE:
        raise BackendError(
            f"backend {name!r} differs from 'chunked' by {error:.1%} on a small test of {feature} "
            f"on {device}. Its package does not act as the tested release does. Use backend 'sdpa'."
        )
    passed.add((name, device, dtype))


def _problems(
    device: torch.device, dtype: torch.dtype, any_mask: bool
) -> Iterator[tuple[str, Problem]]:
    rng = torch.Generator().manual_seed(0)

    def drawn(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=rng).to(device, dtype).requires_grad_()

    def last_token(x: Problem) -> Problem:
        own = x.correction and Correction(x.correction.q[..., -1:, :], *x.correction[1:])
        own = own and Correction(*(part.detach() for part in own))
        return replace(
            x, q=x.q[..., -1:, :].detach(), k=x.k.detach(), v=x.v.detach(), correction=own
        )

    q, k, v = (drawn(1, 1, 2, 1, 40, 64) for _ in range(3))
    ring = Ring(period=18, collar=4, window=-1, wrap=True, causal=True)
    angles = torch.rand(3, 8, generator=rng, dtype=torch.float64).to(device)
    causal = Problem(q, k, v, ring, 4.0, 0.125, inv_freq=angles[0], twist=angles[1:])
    geared = replace(causal, ring=ring._replace(gear=2, anchors=2))
    padding = (torch.arange(40, device=device) >= 3).expand(1, 40, -1)
    yield "laps", causal
    yield "both directions", replace(causal, ring=ring._replace(collar=0, causal=False))
    yield "a window and padding", replace(causal, ring=ring._replace(window=6), mask=padding)
    yield "the gear", geared
    yield "one token", last_token(geared)
    if any_mask:
        yield "branches", replace(geared, key_positions=torch.arange(40).clamp(max=37)[None])

    q, k, v = (drawn(1, 2, 1, 1, 330, 80) for _ in range(3))  # many tiles
    alpha, beta = (1 + drawn(2, 2, dtype=torch.float32).detach() / 4).unbind()
    reach = torch.tensor([0.0, 0.7], device=device)
    correction = Correction(
        drawn(1, 2, 330, 80), alpha.requires_grad_(), beta.requires_grad_(), reach
    )
    long = Problem(q, k, v, geared.ring._replace(period=512), 0.0, 0.125, inv_freq=angles[0])
    yield "a calibration with heads that read far", (long := replace(long, correction=correction))

    anchors = StoredKeys(*drawn(2, 1, 2, 1, 1, 2, 80).detach())
    far = StoredKeys(*drawn(2, 1, 1, 1, 1, 50, 80).detach())
    distant = Distant(torch.tensor([50]), anchors, far, reach.nonzero()[:, 0])
    cached = last_token(replace(long, k=k[..., :4, :], v=v[..., :4, :], distant=distant))
    yield "the bounded cache", cached


def _error(run: Run, name: Backend, problem: Problem) -> float:
    """The largest relative difference from `chunked`, in the output or a gradient."""
    grad = torch.randn(problem.q.shape, generator=torch.Generator().manual_seed(1)).to(problem.q)
    inputs = [problem.q, problem.k, problem.v, *(problem.correction or ())[:3]]
    got, want = (
        [out.detach(), *(torch.autograd.grad(out, inputs, grad) if problem.needs_grad else ())]
        for out in (run(problem, name), run(problem, "chunked"))
    )
    errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(got, want, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
