"""The `compare` command: metrics and paired tests for any task, and more detail for some."""
