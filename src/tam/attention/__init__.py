"""Toroidal attention. It needs only torch.

Read `functional.py`, `geometry/stretches.py` and `backends/chunked.py`, in that order.

The shape legend: B batch, H query heads, Hkv KV heads, N tokens (Nq queries, Nk keys), E head
width, G groups, D platters, R query heads per KV head, W platter width.
"""
