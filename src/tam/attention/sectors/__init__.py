"""Chosen sectors: a query reads a few runs of the far keys, as if they lay close behind it.

    votes     the last tokens choose the runs, once for all layers
    packing   far keys and values are kept in 4 bits
    reading   the chosen ones are handed to a backend

Sector s is the `sector_size` tokens from position s · `sector_size` on.
"""
