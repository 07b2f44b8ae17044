"""Speed and memory: of the attention alone, and of a whole model."""
