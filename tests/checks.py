"""Assertions that cannot pass for want of anything to check."""


def every(conditions):
    """Like `all`, but there must be some."""
    return {bool(condition) for condition in conditions} == {True}
