"""Running a causal language model: likelihoods, choices and generation, for every task."""
