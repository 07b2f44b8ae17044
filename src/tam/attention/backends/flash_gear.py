"""The gear, anchors and calibration on FlashAttention-2. Shapes: see `platters.py`.

The collar is a band of offsets. So are the keys beyond it, once they and the queries are turned to
their geared places, as long as they lie in one lap with no penalty or window. That holds for an
extended model up to twice its length. Otherwise their bias is a staircase, which flash-attn cannot
take, and those keys go to PyTorch's kernel as in `geared.py`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tam.attention.backends import flash_kernel, geared
from tam.attention.backends.flash_bands import Call, bands_of, calls_for, over
from tam.attention.backends.geared import Part
from tam.attention.backends.merge import NO_KEYS
from tam.attention.gear import KeySet, key_sets
from tam.attention.problem import Problem


def attend(problem: Problem) -> Tensor:
    groups = problem.groups_reading_far()
    near, far = key_sets(problem, groups)
    ring, parts = problem.ring, []
    if ring.collar and not 0 <= ring.window < ring.collar and problem.key_positions is None:
        near, parts = [keys for keys in near if keys.geared], [_collar(problem)]
    return geared.joined(problem, groups, _over(near, parts), _over(far, []))


def _collar(problem: Problem) -> Part:
    last = problem.ring.collar - 1
    bands = [x._replace(last=min(x.last, last)) for x in bands_of(problem) if x.first <= last]
    out, lse = over(problem, calls_for(problem, bands))
    return out, lse.clamp(min=NO_KEYS)


def _over(sets: list[KeySet], parts: list[Part]) -> Part:
    problem, q = sets[0].problem, sets[0].q
    sets = [keys for keys in sets if keys.keys.k.numel()]
    parts = parts + [_beyond_collar(keys) for keys in sets if _is_band(keys)]
    if others := [keys for keys in sets if not _is_band(keys)]:
        parts.append(geared.end_to_end([geared.over(others, x) for x in geared.strips_of(problem)]))
    return geared.merged(parts or [geared.blind_part(problem, q)])


def _is_band(keys: KeySet) -> bool:
    problem, one_lap = keys.problem, len(keys.spans) == 1
    flat = not problem.strength and keys.ring.window < 0
    return keys.geared and one_lap and flat and problem.key_positions is None


def _beyond_collar(keys: KeySet) -> Part:
    """The first queries see these keys as causal attention does, and the later ones see all."""
    problem, (k, v, j, mask, _, stored) = keys.problem, keys.keys
    q = keys.turned_queries(slice(None), keys.spans[0])
    member = keys.is_member(j)
    if not member.all():
        member = member[:, None].to(q.device).expand(-1, problem.n_queries, -1)
        mask = member if mask is None else mask & member

    no_bias = q.new_zeros(problem.depth, 1, dtype=torch.float32)

    def part(rows: slice, causal: bool) -> Part:
        own = replace(
            problem, q=q[..., rows, :], k=k, v=v, mask=None if mask is None else mask[:, rows],
            ring=problem.ring._replace(causal=causal),
        )  # fmt: skip
        options = flash_kernel.Options(problem.scale, 0.0, -1, 0 if causal else -1, None)
        out, lse = over(own, [Call(slice(None), slice(None), 0, no_bias, options)])
        return out, lse.clamp(min=NO_KEYS)

    if stored:
        return part(slice(None), causal=False)
    start, stop = (int(j[0, end] + problem.ring.collar - keys.i[0, 0]) for end in (0, -1))
    start, stop = max(0, start), max(0, stop + 1)
    parts = [geared.blind_part(problem, q[..., :start, :])]
    if start < stop:
        parts.append(part(slice(start, stop), causal=True))
    if stop < problem.n_queries:
        parts.append(part(slice(stop, None), causal=False))
    return geared.end_to_end(parts)
