"""Speed and memory of the attention alone, on each backend."""
