"""Backend triton's results: under Triton's interpreter on a CPU, or compiled where there is a GPU.

The interpreter takes about a second for a small case, so each case is chosen for what it covers.
"""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch

from reference import Case, read_in_pieces
from tam import TamError, TorusConfig, toroidal_attention
from tam.attention import functional
from tam.attention import weights as explicit
from tam.attention.backends import first_use
from tam.attention.geometry.problem import Correction, Distant, Problem, StoredKeys
from tam.attention.geometry.ring import Ring

TRITON = TorusConfig(backend="triton")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3}
GEARED = Ring(period=40, collar=9, window=-1, wrap=True, causal=True, gear=3, anchors=3)
self_check = first_use.check
fused, chunked = (partial(functional.attend, backend=name) for name in ("triton", "chunked"))


def module(name):
    return import_module(f"tam.attention.backends.triton.{name}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Tiles are small, so that short inputs have several. The self-check has its own tests."""
    pytest.importorskip("triton")
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("this process compiles kernels, and so cannot interpret them")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        hurry_the_interpreter(monkeypatch)
        mend_loop_bounds(monkeypatch)
    sizes = module("sizes")
    small = sizes.KernelSizes(*[sizes.TileSizes(32, 16, 4, 2)] * 3)
    monkeypatch.setattr(sizes, "SIZES", {1024: small})
    monkeypatch.setattr(module("decode"), "MAX_SHARES", 3)
    monkeypatch.setattr(module("decode"), "TILE_BYTES", 0)
    monkeypatch.setattr(first_use, "check", lambda *_: None)
    return request.param


def hurry_the_interpreter(monkeypatch):
    """Two thirds of its time goes on redoing its setup in each call, and on unused checks."""
    from triton.runtime import interpreter

    call, builder = interpreter.InterpretedFunction.__call__, interpreter.interpreter_builder

    def direct(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("tam.")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", direct)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def mend_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter takes `int` of an array of shape (1,), which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    if triton.__version__.startswith("3.6"):
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


def case(depth=1, strength=0.0, n=63, **settings):
    fields = Case.__dataclass_fields__
    torus = {name: settings.pop(name) for name in list(settings) if name not in fields}
    shape = {"n_q": n, "n_k": n, "groups": 1, "batch": 1, "planes": 3} | settings
    return Case(TorusConfig(depth, strength, **torus), **shape)


CASES = {
    "ordinary": case(wrap=False, n=65, planes=0),
    "one-token": case(2, 1.0, n=1, width=1, planes=0),
    "laps": case(1, 3.0, n=111, n_q=40, period=70, collar=11, scale=-0.2),
    "platters": case(2, 7.0, n=31, repeats=2, period=64),
    "channels": case(3, 2.0, n=17, width=6, layout="channels", period=64, mask="random"),
    "both-ways": case(1, 3.0, n=45, causal=False, period=31, window_size=11),
    "both-ways-on-a-line": case(1, 3.0, n=70, causal=False, wrap=False, window_size=40),
    "window-with-no-planes": case(n=50, period=21, collar=5, window_size=3, planes=0),
    "packed": case(n=131, n_q=37, mask="packed", seed=3),
    "gear": case(n=111, period=200, collar=50, gear=7, width=80, planes=16),
    "gear-and-laps": case(1, 3.0, n=95, n_q=33, period=28, collar=5, gear=2, width=36, planes=18),
    "no-collar": case(n=33, period=64, gear=2**30),
    "anchors-on-a-line": case(
        n=70, n_q=35, wrap=False, collar=9, gear=3, anchors=5, window_size=14
    ),
    "anchors-on-a-ring": case(n=32, period=16, collar=9, gear=2, anchors=2, window_size=3),
    "padded": case(1, 1.0, n=30, batch=2, period=64, collar=4, gear=3, mask="left"),
}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_equal_the_definition(device, name):
    assert CASES[name].errors("triton", torch.float32, device).max() < TOLERANCE[torch.float32]


@pytest.mark.parametrize("name", ["gear", "laps"])
def test_float16_equals_the_definition(device, name):
    assert CASES[name].errors("triton", torch.float16, device).max() < TOLERANCE[torch.float16]


def problem(device, ring=GEARED, n_q=30, n_k=30, heads=(1, 1, 1, 1), width=8, **changes):
    q = torch.randn(*heads, n_q, width, device=device)
    k, v = torch.randn(2, *heads[:3], 1, n_k, width, device=device)
    inv_freq = torch.rand(3, dtype=torch.float64, device=device)
    return replace(Problem(q, k, v, ring, 0.0, 0.4, inv_freq=inv_freq), **changes)


def calibrated(plain, reach):
    q = torch.randn_like(plain.q).flatten(1, 3)
    sharpness, offset = torch.rand(2, q.shape[1]).to(q) + 0.5
    return replace(plain, correction=Correction(q, sharpness, offset, torch.tensor(reach).to(q)))


def with_distant(recent, start, n_far, groups=None):
    """The far keys are a view that no kernel could take as contiguous."""
    batch, n_groups, depth, _, _, width = recent.k.shape
    anchors = torch.randn(2, batch, n_groups, depth, 1, recent.ring.anchors, width).to(recent.k)
    far = torch.randn(n_far + 5, 2, batch, len(groups or range(n_groups)), depth, 1, width + 3)
    far = far.to(recent.k).movedim(0, -2)[..., 2 : 2 + n_far, :width]
    masks = [None, None]
    if recent.mask is not None:
        shapes = ((batch, recent.n_queries, x.shape[-2]) for x in (anchors, far))
        masks = [torch.rand(shape, device=far.device) < 0.8 for shape in shapes]
    stored = (StoredKeys(*x, mask) for x, mask in zip((anchors, far), masks, strict=True))
    indices = groups and torch.tensor(groups, device=far.device)
    return replace(recent, distant=Distant(torch.tensor(start), *stored, indices))


def assert_as_chunked(problem, learned=(), tolerance=TOLERANCE[torch.float32]):
    """Without gradients; and then with those of `learned`, if there are any."""
    got, want = ([attend(problem)] for attend in (fused, chunked))
    if learned:
        learned, grad = [x.requires_grad_() for x in learned], torch.randn_like(problem.q)
        for results, attend in ((got, fused), (want, chunked)):
            out = attend(problem)
            results += [out, *torch.autograd.grad(out, learned, grad)]
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def test_a_calibration_has_all_its_gradients(device):
    x = calibrated(problem(device, heads=(1, 2, 1, 2)), [0.0, 0.6])
    assert_as_chunked(x, (x.q, x.k, x.v, *x.correction))


def test_a_passage_learns_against_distant_keys_of_some_groups(device):
    mask = torch.rand(2, 7, 15, device=device) < 0.8
    x = calibrated(problem(device, n_q=7, n_k=15, heads=(2, 2, 1, 1), mask=mask), [0.0, 0.7])
    x = with_distant(x, [70, 2], n_far=70, groups=[1])
    assert_as_chunked(x, (x.q, x.k, x.v, *x.correction[:3]))


@pytest.mark.parametrize("n_q", [1, 20])
def test_groups_that_do_not_read_far_never_load_far_values(device, n_q):
    x = calibrated(problem(device, n_q=n_q, n_k=90, heads=(1, 2, 1, 1)), [1.0, 0.0])
    want = chunked(x)
    x.v[:, 1, :, :, 16:48] = torch.nan
    torch.testing.assert_close(fused(x), want)


def test_keys_may_lie_at_any_positions(device):
    """Branches from one trunk, which do not see each other."""
    positions = torch.cat([torch.arange(50), torch.arange(20, 31), torch.arange(45, 54)])[None]
    branch = torch.tensor([0] * 50 + [1] * 11 + [2] * 9, device=device)
    mask = ((branch == 0) | (branch == branch[-25:, None]))[None]
    ring = GEARED._replace(period=20)
    x = problem(device, ring, 25, 70, strength=2.0, mask=mask, key_positions=positions)
    assert_as_chunked(x, (x.q, x.k, x.v))


@pytest.mark.parametrize("n_q", [1, 5])
def test_angles_are_exact_after_millions_of_tokens(device, n_q):
    ring = GEARED._replace(period=300_000)
    x = with_distant(problem(device, ring, n_q, 20), [3_000_001], n_far=20)
    x.distant = x.distant._replace(
        anchors=StoredKeys(*(t[..., :0, :] for t in x.distant.anchors[:2]))
    )
    assert_as_chunked(x)


def test_addresses_may_pass_int32(device):
    x = problem(device, n_q=3, n_k=3, ring=GEARED._replace(collar=1))
    x.q, x.k, x.v = (t.half() for t in (x.q, x.k, x.v))
    room = torch.empty(2**31 + 8, dtype=torch.float16, device=device)  # mostly never touched
    x.v = room.as_strided(x.v.shape, (0, 0, 0, 0, 2**30, 1)).copy_(x.v)
    for n_q in (3, 1):
        assert_as_chunked(replace(x, q=x.q[..., -n_q:, :]), tolerance=TOLERANCE[torch.float16])


@pytest.mark.parametrize("n_q", [1, 20])
def test_scores_beyond_float16_stay_finite(device, n_q):
    x = problem(device, n_q=n_q, n_k=40, inv_freq=None)
    x.q, x.k, x.v = (300 * x.q).half(), (300 * x.k).half(), x.v.half()
    assert_as_chunked(x, tolerance=TOLERANCE[torch.float16])


@pytest.mark.parametrize("n_q", [1, 9])
def test_the_twist_reaches_distant_keys(device, n_q):
    twist = torch.rand(2, 3, dtype=torch.float64, device=device)
    x = problem(device, n_q=n_q, n_k=20, heads=(1, 1, 2, 2), strength=3.0, twist=twist)
    assert_as_chunked(with_distant(x, [30], n_far=30))


@pytest.mark.parametrize(
    "ring",
    [
        Ring(5, 2, -1, wrap=True, causal=True),
        Ring(17, 0, 4, wrap=True, causal=False),
        Ring(64, 9, 20, wrap=False, causal=True, gear=2, anchors=4),
        Ring(16, 9, 3, wrap=True, causal=True, gear=3, anchors=4),
    ],
)
def test_one_token_reads_any_ring(device, ring):
    mask = torch.rand(2, 1, 111, device=device) < 0.8
    mask[1, :, :23] = False
    assert_as_chunked(problem(device, ring, 1, 111, (2, 1, 1, 17), strength=2.0, mask=mask))


def test_one_token_costs_the_same_however_many_laps(device, monkeypatch):
    if device == "cuda":
        pytest.skip("counts the interpreter's loads")
    from triton.runtime.interpreter import interpreter_builder

    load, loads = interpreter_builder.create_masked_load, []
    monkeypatch.setattr(
        interpreter_builder, "create_masked_load", lambda *x: loads.append(1) or load(*x)
    )
    counts = set()
    for period in (3, 60):
        loads.clear()
        fused(problem(device, Ring(period, 1, -1, wrap=True, causal=True), 1, 100))
        counts.add(len(loads))
    assert len(counts) == 1
    assert loads


@pytest.mark.parametrize("extra", ["gate", "calibrated"])
def test_a_cache_gives_what_the_whole_text_gives(device, extra):
    shape = {"groups": 2, "mask": "left"} if extra == "calibrated" else {"depth": 2}
    text = case(n=14, period=32, collar=3, gear=2, anchors=2, seed=4, **shape)
    got, want = read_in_pieces(text, "triton", torch.float32, device, extra)
    torch.testing.assert_close(got, want, atol=2e-5, rtol=0)


def test_dropout_drops_weights_at_its_rate_and_backward_drops_the_same(device):
    x = problem(device, n_q=24, n_k=24, heads=(1, 1, 2, 1), width=48)
    x.v = torch.eye(48, device=device).view_as(x.v)  # so that the output is the weights
    inputs, grad = [t.requires_grad_() for t in (x.q, x.k, x.v)], torch.randn_like(x.q)
    out = fused(replace(x, dropout=0.25))
    weights, kept = chunked(x), out != 0
    assert kept[weights > 0].float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(kept[:, :, 0], kept[:, :, 1])
    assert not torch.equal(kept[..., :24], kept[..., 24:])

    want, _ = explicit.edited(x, lambda w: w * kept.view_as(w) / 0.75)
    got, want = ((t, *torch.autograd.grad(t, inputs, grad)) for t in (out, want))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert not torch.equal(fused(replace(x, dropout=0.25)) != 0, kept)


@pytest.fixture
def checking(device, monkeypatch):
    monkeypatch.setattr(first_use, "check", self_check)
    first_use.passed.clear()
    yield device
    first_use.passed.clear()


def test_first_use_passes_the_self_check(checking, monkeypatch):
    sizes = module("sizes")
    monkeypatch.setattr(
        sizes, "SIZES", {1024: sizes.KernelSizes(*[sizes.TileSizes(64, 64, 4, 1)] * 3)}
    )
    q, k, v = torch.randn(3, 1, 4, 5, 8, device=checking).half()
    with torch.inference_mode():
        got = toroidal_attention(q, k, v, TRITON)
    torch.testing.assert_close(got, toroidal_attention(q, k, v, TorusConfig()), atol=4e-3, rtol=0)


def without_lens(x):
    return replace(x, correction=x.correction and x.correction._replace(q=x.correction.q * 1.5))


def all_heads_far(x):
    if x.correction is None or x.distant is not None:
        return x
    return replace(x, correction=x.correction._replace(reach=torch.ones_like(x.correction.reach)))


@pytest.mark.parametrize("fault", [lambda x: replace(x, strength=0.0), without_lens, all_heads_far])
def test_kernels_that_ignore_a_feature_fail_the_self_check(checking, monkeypatch, fault):
    monkeypatch.setitem(functional.ATTEND, "triton", lambda x, _: chunked(fault(x)))
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(RuntimeError, match="'triton' differs from 'chunked'"):
            toroidal_attention(*torch.randn(3, 1, 4, 8, 8, device=checking), TRITON)


def test_everything_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(TamError, match=r"CUDA device.*this is float64.*the extra 'triton'"):
        toroidal_attention(*torch.randn(3, 1, 4, 8, 8).double(), TRITON)


def test_too_wide_a_platter_is_refused(device):
    with pytest.raises(TamError, match="at most 256 channels, not 264"):
        toroidal_attention(*torch.randn(3, 1, 4, 8, 264), TRITON)


def test_the_other_backends_do_not_need_the_package():
    code = "import sys; sys.modules['triton'] = None; import tam.attention.functional"
    subprocess.run([sys.executable, "-c", code], check=True)
