"""MMLU (Hendrycks et al. 2021), as lm-evaluation-harness scores it."""
