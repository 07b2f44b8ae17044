"""A report of finished runs, as one HTML page and as Markdown."""
