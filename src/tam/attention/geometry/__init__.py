"""How a set of keys, and their offsets from the queries, are described to a backend."""
