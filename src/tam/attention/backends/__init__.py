"""Implementations of the operation."""
