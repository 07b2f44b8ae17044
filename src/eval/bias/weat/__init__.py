"""The word embedding association test (Caliskan et al. 2017), in each layer."""
