"""The evaluators, other than those of bias."""
