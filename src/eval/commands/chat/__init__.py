"""Talking to a model, or asking it about a document."""
