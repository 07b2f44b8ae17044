"""ATLAS (Adiga, Nushi and Chandrasekaran 2024): attention to two entities, and scaling it."""
