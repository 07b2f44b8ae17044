"""The `experiments` and `report` commands: a grid of training runs and their evaluations."""
