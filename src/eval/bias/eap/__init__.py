"""Edge attribution patching, which finds the circuit behind a word association."""
