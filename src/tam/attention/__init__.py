"""The definition of the attention. It needs only torch."""
