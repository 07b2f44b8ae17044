"""Long-context tasks (LongBench, SCROLLS, recall, many-shot TREC) and baseline methods."""
