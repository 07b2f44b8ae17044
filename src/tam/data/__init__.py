"""Text and synthetic tokens, for training and for evaluation."""
