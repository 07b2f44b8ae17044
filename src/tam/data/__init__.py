"""Text, chat and synthetic data sources, for training and for evaluation."""
