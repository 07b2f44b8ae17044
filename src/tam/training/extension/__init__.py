"""Calibrate an extended model's attention to far keys, with the base model frozen."""
