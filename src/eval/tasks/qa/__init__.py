"""`qa`: people's questions about long texts."""
