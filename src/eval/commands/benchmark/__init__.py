"""The `benchmark` command: speed and memory of each attention backend, and of whole models."""
