"""Backend triton's kernels, compiled for real cards with no GPU at hand.

A process that has interpreted kernels cannot compile any, so the test runs this file as a script.
`python FILE 90 geared` prints what each kernel of that workload needs on sm_90.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tam.attention.geometry import Ring
from tam.attention.problem import Correction, Distant, Problem, Stored

triton = pytest.importorskip("triton")

GEARED = Ring(2048, 512, -1, wrap=True, causal=True, gear=10, anchors=64)
RING = Ring(2048, 512, -1, wrap=True, causal=True)


def problem(ring, width, dtype=torch.bfloat16, n=4096, depth=1, grad=True, **changes):
    q = torch.empty(1, 2, depth, 2, n, width, dtype=dtype, requires_grad=grad)
    k = torch.empty(1, 2, depth, 1, n, width, dtype=dtype, requires_grad=grad)
    inv_freq = torch.ones(16 if width == 80 else width // 2, dtype=torch.float64)
    return replace(Problem(q, k, k, ring, 0.0, 0.1, inv_freq=inv_freq), **changes)


def calibrated(plain):
    correction = Correction(plain.q.flatten(1, 3), torch.ones(4), torch.ones(4), torch.ones(2))
    return replace(plain, correction=correction)


def cached(whole, n_queries):
    k, start = whole.k, whole.n_keys - whole.ring.collar - n_queries + 1
    anchors, far = k[..., :64, :], k[:, :1, ..., :start, :]
    stored = Stored(anchors, anchors), Stored(far, far)
    recent = replace(
        whole, q=whole.q[..., -n_queries:, :], k=k[..., start:, :], v=k[..., start:, :]
    )
    return calibrated(
        replace(recent, distant=Distant(torch.tensor([start]), *stored, torch.tensor([1])))
    )


def everything():
    return problem(
        GEARED._replace(period=128, collar=16, window=40), 40, n=2048, depth=2, strength=0.1,
        dropout=0.1, mask=torch.ones(1, 2048, 2048, dtype=torch.bool),
        key_positions=torch.arange(2048)[None],
    )  # fmt: skip


WORKLOADS = {
    "geared": lambda: problem(GEARED, 64),
    "geared-80": lambda: calibrated(problem(GEARED, 80, torch.float16)),
    "geared-128": lambda: problem(GEARED, 128),
    "piece": lambda: cached(problem(GEARED, 80, grad=False), 256),
    "token": lambda: cached(problem(GEARED, 80, grad=False), 1),
    "laps": lambda: problem(RING, 64, depth=4, strength=0.1),
    "laps-token": lambda: problem(
        RING, 128, depth=4, strength=0.1, grad=False, q=torch.empty(1, 2, 4, 2, 1, 128).bfloat16()
    ),
    "float32": lambda: problem(GEARED, 64, torch.float32),
    "float32-128": lambda: problem(RING, 128, torch.float32),
    "widest": lambda: problem(RING, 256),
    "float32-widest": lambda: problem(RING, 256, torch.float32),
    "everything": everything,
}


def compiled(card, workload):
    """By kernel: bytes of shared memory, registers, and bytes of each thread that are spilled."""
    from triton.backends.compiler import GPUTarget

    from tam.attention.backends.triton import _attend

    needs, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        needs[kernel.name] = {
            "shared": kernel.metadata.shared,
            "registers": registers,
            "spilled": stack,
        }

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card,
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", card, 32),
        )
    )
    out = _attend(WORKLOADS[workload]())
    if out.requires_grad:
        out.backward(torch.empty_like(out))
    triton.JITFunction.run = launch
    return needs


if __name__ == "__main__":
    for workload in sys.argv[2:]:
        print(json.dumps({workload: compiled(int(sys.argv[1]), workload)}), flush=True)
