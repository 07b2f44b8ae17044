"""A GPU backend's first use on a device: it must agree with `chunked` on small inputs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from tam.attention.backends import chunked
from tam.attention.geometry import Ring
from tam.attention.problem import Problem
from tam.support.errors import TamError

Attend = Callable[[Problem], Tensor]

TOLERANCE = 0.03


def check(name: str, attend: Attend, device: torch.device, dtype: torch.dtype, cause: str) -> None:
    # A new thread is free of the caller's no_grad, autocast and checkpointing hooks.
    with ThreadPoolExecutor(1) as thread:
        errors = thread.submit(lambda: [_error(attend, x) for x in _problems(device, dtype)])
    if (error := max(errors.result())) > TOLERANCE:
        raise BackendError(
            f"backend {name!r} differs from 'chunked' by {error:.1%} on a small test input on "
            f"{device}. {cause} Use backend 'sdpa'."
        )


class BackendError(TamError, RuntimeError):
    """A backend's results cannot be trusted here."""


def _problems(device: torch.device, dtype: torch.dtype) -> Iterator[Problem]:
    """Laps and platters: causal, bidirectional, in gear, and for one token. Then many tiles."""
    rng = torch.Generator().manual_seed(0)
    drawn = torch.randn(3, 1, 1, 2, 1, 40, 64, generator=rng).to(device, dtype)
    q, k, v = (x.clone().requires_grad_() for x in drawn)
    ring = Ring(period=18, collar=4, window=-1, wrap=True, causal=True)
    causal = Problem(q, k, v, ring, 4.0, 0.125, inv_freq=torch.rand(8, generator=rng).to(device))
    geared = replace(causal, ring=ring._replace(gear=2, anchors=2))
    yield causal
    yield replace(causal, ring=ring._replace(collar=0, causal=False))
    yield geared
    yield replace(geared, q=drawn[0, ..., -1:, :], k=drawn[1], v=drawn[2])

    drawn = torch.randn(3, 1, 1, 1, 1, 330, 80, generator=rng).to(device, dtype)
    q, k, v = (x.clone().requires_grad_() for x in drawn)
    yield replace(geared, q=q, k=k, v=v, strength=0.0, ring=geared.ring._replace(period=512))


def _error(attend: Attend, problem: Problem) -> float:
    """The largest relative difference from `chunked`, in the output or a gradient."""
    grad = torch.randn(problem.q.shape, generator=torch.Generator().manual_seed(1)).to(problem.q)
    inputs = (problem.q, problem.k, problem.v)
    got, want = (
        [out.detach(), *(torch.autograd.grad(out, inputs, grad) if problem.needs_grad else ())]
        for out in (attend(problem), chunked.attend(problem))
    )
    errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(got, want, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
