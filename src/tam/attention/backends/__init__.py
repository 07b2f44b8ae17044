"""Implementations of the operation. Each maps a `Problem` to its output (B, G, D, R, Nq, W)."""
