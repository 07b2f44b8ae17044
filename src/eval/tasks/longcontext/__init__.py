"""Long context: LongBench, SCROLLS, planted facts, many-shot TREC, and the rival methods."""
