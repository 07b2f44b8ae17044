"""Edge attribution patching: the circuit of a word association."""
