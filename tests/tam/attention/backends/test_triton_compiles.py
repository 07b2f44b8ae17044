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
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tam.attention.functional import attend
from tam.attention.geometry.problem import Correction, Distant, Problem, StoredKeys
from tam.attention.geometry.ring import Ring

triton = pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89, which have the least
GEARED = Ring(2048, 512, -1, wrap=True, causal=True, gear=10, anchors=64)
RING = Ring(2048, 512, -1, wrap=True, causal=True)


def problem(ring, width, dtype=torch.bfloat16, heads=(1, 2, 1, 2), grad=True, **changes):
    q = torch.empty(*heads, 4096, width, dtype=dtype, requires_grad=grad)
    k = torch.empty(*heads[:3], 1, 4096, width, dtype=dtype, requires_grad=grad)
    inv_freq = torch.ones(16 if width == 80 else width // 2, dtype=torch.float64)
    return replace(Problem(q, k, k, ring, 0.0, 0.1, inv_freq=inv_freq), **changes)


def calibrated(plain):
    correction = Correction(plain.q.flatten(1, 3), torch.ones(4), torch.ones(4), torch.ones(2))
    return replace(plain, correction=correction)


def last(whole, n_queries):
    return replace(whole, q=whole.q[..., -n_queries:, :])


def cached(n_queries):
    """Phi-2's heads against a bounded cache, with half of them reading far."""
    whole = last(problem(GEARED, 80, torch.float16, grad=False), n_queries)
    start = whole.n_keys - GEARED.collar - n_queries + 1
    anchors, far, k = whole.k[..., :64, :], whole.k[:, :1, ..., :start, :], whole.k[..., start:, :]
    stored = StoredKeys(anchors, anchors), StoredKeys(far, far)
    distant = Distant(torch.tensor([start]), *stored, torch.tensor([1]))
    return calibrated(replace(whole, k=k, v=k, distant=distant))


def extras(**changes):
    """Triton makes a constant of every argument that is 1, so as many as possible are."""
    ring = Ring(period=8, collar=1, window=1, wrap=True, causal=True)
    mask = torch.ones(1, 4096, 4096, dtype=torch.bool)
    return problem(ring, 40, heads=(1, 1, 1, 1), strength=0.1, mask=mask, **changes)


WORKLOADS = {
    "geared": lambda: problem(GEARED, 64),
    "geared-80": lambda: calibrated(problem(GEARED, 80, torch.float16)),
    "geared-128": lambda: problem(GEARED, 128),
    "piece": lambda: cached(256),
    "token": lambda: cached(1),
    "laps": lambda: problem(RING, 64, heads=(1, 2, 4, 1), strength=0.1),
    "extras": lambda: extras(dropout=0.1),
    "extras-token": lambda: last(extras(grad=False), 1),
    "branches": lambda: problem(GEARED, 64, grad=False, key_positions=torch.arange(4096)[None]),
    "float32": lambda: problem(GEARED, 64, torch.float32),
    "widest": lambda: problem(RING, 256),
    "widest-float32": lambda: problem(RING, 256, torch.float32),
    "widest-token": lambda: last(problem(RING, 256, torch.float32, grad=False), 1),
}


def cuobjdump(cubin, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [tool, option, file.name]
        env = {"PATH": str(tool.parent)}  # for nvdisasm
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def spills_in_tile_loops(cubin):
    """Instructions that use local memory, in the innermost loops that multiply matrices."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(cubin, "-sass"))
    code = {int(address, 16): text for address, text in listing}
    products, spills = (
        [at for at, text in code.items() if re.search(x, text)] for x in ("HG?MMA", "LDL|STL")
    )
    jumps = ((re.search(r"BRA.*0x(\w+)", text), at) for at, text in code.items())
    loops = [range(int(target[1], 16), at) for target, at in jumps if target]
    loops = [loop for loop in loops if any(at in loop for at in products)]
    inner = [x for x in loops if not any(y.stop in x and y.start in x for y in loops)]
    assert inner, "the listing was not understood"
    return sum(at in loop for loop in inner for at in spills)


def needs_of(kernel):
    """Shared memory, and each thread's spills, are in bytes."""
    cubin = kernel.asm["cubin"]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(cubin, "-res-usage"))
    registers, spilled = map(int, usage.groups())
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "spills in tile loops": spills_in_tile_loops(cubin) if spilled else 0,
    }


def compiled(card, problem):
    """By name, what each kernel needs that the problem's forward and backward would launch."""
    from triton.backends.compiler import GPUTarget

    needs, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        needs[kernel.name] = needs_of(kernel)

    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    triton.runtime.driver.set_active(driver)
    with patch.object(triton.JITFunction, "run", compile_only):
        if (out := attend(problem, "triton")).requires_grad:
            out.backward(torch.empty_like(out))
    return needs


def in_a_new_process(card, workloads, folder):
    env = {"TRITON_CACHE_DIR": str(folder), **os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, __file__, str(card), *workloads]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    return {(x["workload"], x["kernel"]): x for x in map(json.loads, lines)}


@pytest.mark.parametrize(
    ("card", "workloads"), [(80, ["geared", "token"]), (90, ["geared-80", "token"])]
)
def test_an_extended_model_keeps_its_tiles_in_registers(card, workloads, tmp_path):
    kernels = in_a_new_process(card, workloads, tmp_path)
    names = {"turn", "forward", "query_gradients", "key_gradients", "shares", "merge"}
    assert {name for _, name in kernels} == names
    for needs in kernels.values():
        assert needs["shared"] <= SHARED_MEMORY, needs
        assert needs["spilled"] <= 128, needs
        assert needs["spills in tile loops"] == 0, needs


@pytest.mark.parametrize(
    ("card", "workloads", "count"),
    [(80, ["extras", "branches"], 6), (90, ["widest", "extras-token"], 5)],
)
def test_other_features_compile_and_fit_in_shared_memory(card, workloads, count, tmp_path):
    kernels = in_a_new_process(card, workloads, tmp_path)
    assert len(kernels) == count
    for needs in kernels.values():
        assert needs["shared"] <= SHARED_MEMORY, needs


if __name__ == "__main__":
    for workload in sys.argv[2:]:
        for kernel, needs in compiled(int(sys.argv[1]), WORKLOADS[workload]()).items():
            print(json.dumps({"workload": workload, "kernel": kernel, **needs}), flush=True)
