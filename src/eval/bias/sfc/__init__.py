"""Feature surgery: sparse autoencoders (SAEs) of attention outputs, and gating their features."""
