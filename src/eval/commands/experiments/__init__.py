"""A grid of training runs and their evaluations."""
