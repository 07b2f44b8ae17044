"""The forward and backward kernels under autograd.

Queries and own keys come in up to three and two forms: as they came, in gear, and corrected. Each
form is an input with a gradient of its own, and autograd adds them up.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from tam.attention.backends.triton.arguments import Blend, CommonArguments, SweepArguments, View
from tam.attention.backends.triton.backward import SoftmaxGradients, key_gradients, query_gradients
from tam.attention.backends.triton.forward import forward
from tam.attention.backends.triton.plan import Plan, Source, Sweep
from tam.attention.backends.triton.prepare import Turn, mask_as_bits
from tam.attention.backends.triton.sizes import TileSizes, tile_sizes
from tam.attention.geometry.problem import StoredKeys
from tam.attention.merge import Attended, calibrated


class Forms(NamedTuple):
    """For each sweep, the form of the queries and that of the own keys."""

    queries: list[int]
    keys: list[int]  # −1: it has stored keys


def attend(plan: Plan) -> Tensor:
    problem, call = plan.problem, CommonArguments.of(plan)
    forms, queries, keys = _in_all_forms(plan, call)
    if not problem.needs_grad:
        return _forward(plan, call, forms, queries, keys, problem.v, 1, Blend.of(problem))[0]
    results = _Attention.apply(plan, call, forms, problem.v, *queries, *keys)
    if problem.correction is None:
        return results[0]
    near, far = (Attended(*results[part::2]) for part in (0, 1))
    return calibrated(near, far, slice(None), problem.correction).to(problem.q.dtype)


def _in_all_forms(plan: Plan, call: CommonArguments) -> tuple[Forms, list[Tensor], list[Tensor]]:
    problem = plan.problem

    def turns(sweep: Sweep) -> bool:
        return sweep.gear > 1 and call.channels.inv_freq is not None

    @cache
    def steps(gear: int) -> Tensor:
        positions = plan.positions().int().contiguous()
        return positions // gear - positions

    def query(sweep: Sweep) -> Tensor:
        q = problem.far_queries if sweep.far else problem.q
        if not turns(sweep):
            return q
        return Turn.apply(q, steps(sweep.gear)[:, -problem.n_queries :] + sweep.lead, call.channels)

    def key(sweep: Sweep) -> Tensor:
        k = problem.k
        return Turn.apply(k, steps(sweep.gear), call.channels) if turns(sweep) else k

    own = [sweep for sweep in plan.sweeps if sweep.source == Source.OWN]
    queries, query_forms = _distinct(plan.sweeps, lambda sweep: (turns(sweep), sweep.far), query)
    keys, key_forms = _distinct(own, turns, key)
    forms = Forms(
        [query_forms[x] for x in plan.sweeps], [key_forms.get(x, -1) for x in plan.sweeps]
    )
    return forms, queries, keys


def _distinct(
    sweeps: list[Sweep], kind: Callable[[Sweep], object], build: Callable[[Sweep], Tensor]
) -> tuple[list[Tensor], dict[Sweep, int]]:
    """One tensor for each kind of sweep, and the index of each sweep's."""
    samples = {kind(sweep): sweep for sweep in sweeps}
    return [*map(build, samples.values())], {x: list(samples).index(kind(x)) for x in sweeps}


def _arguments(
    plan: Plan, forms: Forms, keys: Sequence[Tensor], v: Tensor, holding_keys: bool = False
) -> tuple[SweepArguments, ...]:
    arguments, bits = [], dict[Source, Tensor]()
    for sweep, query, key in zip(plan.sweeps, *forms, strict=True):
        stored = plan.keys(sweep)
        if stored.mask is not None and sweep.source not in bits and (key >= 0 or not holding_keys):
            bits[sweep.source] = mask_as_bits(stored.mask.mT if holding_keys else stored.mask)
        k, values = stored[:2] if key < 0 else (keys[key], v)
        stored = StoredKeys(k, values, bits.get(sweep.source))
        arguments.append(SweepArguments.of(plan, sweep, stored, query, key))
    return tuple(arguments)


def _grid(x: Tensor, tiling: TileSizes) -> tuple[int]:
    return (x.shape[:4].numel() * triton.cdiv(x.shape[4], tiling.HELD),)


def _forward(
    plan: Plan, call: CommonArguments, forms: Forms, queries: Sequence[Tensor],
    keys: Sequence[Tensor], v: Tensor, n_parts: int, blend: Blend | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The outputs of the softmaxes, and then their LSEs."""
    q, tiling = queries[0], tile_sizes(plan, call, v.dtype)[0]
    outs = tuple(View.empty_like(q) for _ in range(n_parts))
    lses = tuple(q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(n_parts))
    forward[_grid(q, tiling)](
        call, _arguments(plan, forms, keys, v), tuple(map(View.of, queries)), outs, lses, blend,
        q.shape[4], **tiling._asdict(),
    )  # fmt: skip
    return *(out.data for out in outs), *lses


class _Attention(torch.autograd.Function):
    """Unlike flash-attn's, these LSEs have gradients, so autograd can do a calibration's blend."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, call: CommonArguments, forms: Forms, v: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        split, n_parts = max(forms.queries) + 1, 1 if plan.problem.correction is None else 2
        results = _forward(plan, call, forms, inputs[:split], inputs[split:], v, n_parts)
        ctx.save_for_backward(v, *inputs, *results)
        ctx.plan, ctx.call, ctx.forms = plan.without_inputs(), call, forms
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, call, forms = ctx.plan, ctx.call, ctx.forms
        (v, *saved), split, n_parts = ctx.saved_tensors, max(forms.queries) + 1, len(grads) // 2
        queries, keys, results = saved[:split], saved[split : -len(grads)], saved[-len(grads) :]
        parts = tuple(
            SoftmaxGradients(
                View.of(out), View.of(grad), lse, lse_grad.contiguous(), torch.empty_like(lse)
            )
            for (out, lse), (grad, lse_grad) in (
                (results[n::n_parts], grads[n::n_parts]) for n in range(n_parts)
            )
        )
        views, (_, of_queries, of_keys) = (
            tuple(map(View.of, queries)),
            tile_sizes(plan, call, v.dtype),
        )
        dqs, dks, (dv,) = (tuple(map(View.empty_like, x)) for x in (queries, keys, [v]))

        query_gradients[_grid(queries[0], of_queries)](
            call, _arguments(plan, forms, keys, v), views, parts, dqs, queries[0].shape[4],
            **of_queries._asdict(),
        )  # fmt: skip
        key_gradients[_grid(v, of_keys)](
            call, _arguments(plan, forms, keys, v, holding_keys=True), views, parts, dks, dv,
            v.shape[4], **of_keys._asdict(),
        )  # fmt: skip
        return None, None, None, *(x.data for x in (dv, *dqs, *dks))
