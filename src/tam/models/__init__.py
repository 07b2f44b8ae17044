"""What MODEL means: opening, checking and loading one; checkpoints, identity and precision."""
