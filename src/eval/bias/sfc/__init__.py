"""Feature surgery: sparse autoencoders of the attention, and gating their features."""
