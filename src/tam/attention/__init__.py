"""Toroidal attention, and attention past a model's trained length. It needs only torch.

There are two attentions, and a layer's `TorusConfig` (`config.py`) decides which it computes:

    ring/       The stacked ring, which is this project's own idea. Start with `ring/__init__.py`.
    long/       Long context: a local window, attention sinks, and distant keys that are either
                block-sparse or at grouped positions. Start with `long/__init__.py`.
                Grouped positions can be combined with the ring, and sectors cannot.

The rest serves both:

    torus.py        `Torus`, the module that holds the parameters and calls one of the two.
    layer.py        A whole layer with projections, for models that are trained from scratch.
    functional.py   The operation as a function, with no parameters.
    geometry/       A stretch, which is a segment of keys in the form that a backend takes.
    backends/       The kernels that score a stretch. `chunked.py` is the readable reference.
    merge.py        Joining attention over several sets of keys by log-sum-exp (LSE).
    weights.py      The attention weights themselves, for analysis.
    options.py      The mask, the scale and the other arguments of one call.
    rotary.py       Rotary positions (RoPE).
    registry.py     What each backend needs.
    scales.py       The parameters of a control, which is ordinary attention trained alike.

Shapes use these letters: B batch, H query heads, Hkv KV heads, R query heads per KV head, N tokens
(Nq queries, Nk keys), E head width, D platters, G groups of D platters, W platter width, and
r rotary frequencies. The host is the pretrained base model that a layer sits in.
"""
