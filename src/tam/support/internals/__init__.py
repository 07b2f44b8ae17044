"""Wraps the private names of other libraries that we depend on, in one file per library.

Nothing else uses one, and `tests/tam/support/test_internals.py` fails when one moves. For
flash-attn, the backend's first-use check does that.
"""
