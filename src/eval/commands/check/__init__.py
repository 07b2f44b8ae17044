"""The `check` command, which compares a converted model with its base model."""
