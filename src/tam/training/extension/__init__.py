"""Calibrating the far range of an extended model, with the host frozen."""
