"""The `qa` task: human-written questions about long texts."""
