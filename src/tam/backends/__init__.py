"""Implementations of the operation. Each maps a `Problem` to its output (B, G, D, R, Nq, W)."""

from tam.backends import chunked, flash2, sdpa

BACKENDS = {"sdpa": sdpa.attend, "chunked": chunked.attend, "flash2": flash2.attend}
