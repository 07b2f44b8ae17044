"""Implementations of the operation. Each maps a `Problem` to its output (B, G, D, R, Nq, W)."""

from tam.backends import chunked, sdpa

BACKENDS = {"sdpa": sdpa.attend, "chunked": chunked.attend}
