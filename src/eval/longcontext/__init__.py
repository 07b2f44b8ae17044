"""Long context: LongBench, SCROLLS and synthetic recall."""
