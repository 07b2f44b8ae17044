"""Comparing finished runs: any task by its metrics and paired tests, and some in more depth."""
