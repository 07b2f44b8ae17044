"""ATLAS (Adiga, Nushi and Chandrasekaran 2024): find and scale attention to a favoured entity."""
