"""Checking a GPU backend against `chunked`, the first time that it is used on a device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from tam.attention.backends import chunked
from tam.attention.geometry.stretches import UNLIMITED, Stretch
from tam.attention.merge import Attended
from tam.attention.registry import BACKENDS, Backend, require
from tam.attention.ring.laps import Ring
from tam.attention.ring.platters import Platters
from tam.support.errors import TamError

Attend = Callable[[Stretch], Attended]

TOLERANCE = 0.03
passed: set[tuple[Backend, torch.device, torch.dtype]] = set()


class BackendError(TamError, RuntimeError):
    """A backend's results cannot be trusted here."""


@torch.compiler.disable
def check(name: Backend, attend: Attend, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the backend can run here, and its outputs and gradients match the reference."""
    if (name, device, dtype) in passed:
        return
    require(name, device, dtype)

    def run(x: Stretch) -> Attended:
        return attend(x if BACKENDS[name].twists else x.twisted())

    def errors() -> dict[str, float]:
        return {feature: _error(run, x) for feature, x in _examples(device, dtype)}

    # A new thread is free of the caller's no_grad, autocast and checkpointing hooks.
    with ThreadPoolExecutor(1) as thread:
        feature, error = max(thread.submit(errors).result().items(), key=lambda item: item[1])
    if error > TOLERANCE:
        raise BackendError(
            f"backend {name!r} differs from 'chunked' by {error:.1%} on a small test of {feature} "
            f"on {device}. Its package does not act as the tested release does. Use backend 'sdpa'."
        )
    passed.add((name, device, dtype))


def _examples(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Stretch]]:
    rng = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Iterator[Tensor]:
        for _ in range(3):
            yield torch.randn(shape, generator=rng).to(device, dtype).requires_grad_()

    ring = Ring(period=18, collar=4, window=-1, wrap=True, causal=True)
    angles = torch.rand(3, 8, generator=rng, dtype=torch.float64).to(device)
    q, k, v = drawn(1, 1, 2, 1, 40, 64)
    causal = Platters(q, k, v, ring, 4.0, 0.125, inv_freq=angles[0], twist=angles[1:])
    padding = (torch.arange(40, device=device) >= 3).expand(1, 40, -1)
    for feature, x in {
        "laps": causal,
        "both directions": replace(causal, ring=ring._replace(collar=0, causal=False)),
        "a window and padding": replace(causal, ring=ring._replace(window=6), mask=padding),
        "one token": replace(causal, q=q[..., -1:, :]).mapped(Tensor.detach),
    }.items():
        yield feature, Stretch.whole(x)

    q, k, v = drawn(1, 2, 1, 1, 330, 80)  # these take many tiles
    long = Platters(q, k, v, ring._replace(period=512, collar=32), 0.0, 0.125, inv_freq=angles[0])
    yield "the local window", (window := Stretch.window(long, [0]))
    far = replace(window, gear=2, nearest=32, furthest=UNLIMITED)
    yield "grouped positions", far.trimmed()


def _error(attend: Attend, x: Stretch) -> float:
    """Return the largest relative difference from `chunked`, in the output or in a gradient."""
    grad = torch.randn(x.q.shape, generator=torch.Generator().manual_seed(1)).to(x.q)

    def results(attended: Attended) -> list[Tensor]:
        out = attended.out.to(x.q.dtype)
        if not x.is_whole:  # weigh it as a merge would, so that the LSE counts too
            out = out * (attended.lse - 4).sigmoid()[..., None].to(out.dtype)
        grads = torch.autograd.grad(out, (x.q, x.k, x.v), grad) if x.needs_grad else ()
        return [out.detach(), *grads]

    pairs = zip(results(attend(x)), results(chunked.attend(x)), strict=True)
    errors = [(got - want).float().norm() / want.float().norm() for got, want in pairs]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
