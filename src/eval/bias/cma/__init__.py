"""Causal mediation (Vig et al. 2020): the heads that carry a gender stereotype."""
