"""The evaluation tasks, except those that measure bias."""
