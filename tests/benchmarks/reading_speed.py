"""How fast an extended model reads a long text, beside a prompt of its trained length.

python tests/benchmarks/reading_speed.py MODEL TEXT_FILE LENGTH
"""

import sys
from functools import partial
from pathlib import Path

import torch

from eval.core import measure
from eval.scoring.reading import PIECE, read
from tam.hosts.caches import cache_bytes
from tam.hosts.context import trained_length
from tam.models.loading import load_opened
from tam.models.opening import open_model


def timed_pieces(model, ids):
    """Return the seconds that each piece of a text takes, and the cache at its end."""
    cache = None

    def go_on(piece):
        nonlocal cache
        cache = read(model, piece, cache).cache

    taken = [measure.seconds(partial(go_on, x), model.device) for x in ids.split(PIECE, dim=1)]
    return torch.tensor(taken), cache


@torch.no_grad()
def main(name, path, length):
    source, length = open_model(name), int(length)
    if not source.conversions:
        source.extend(length, "LENGTH")
    model, short = load_opened(source, frozen=True), trained_length(source.config)
    ids = source.tokenizer(Path(path).read_text(), return_tensors="pt", verbose=False).input_ids
    if ids.shape[1] < length:
        sys.exit(f"{path} has only {ids.shape[1]:,} tokens.")
    read(model, ids[:, :64])  # warm up
    before, _ = timed_pieces(model, ids[:, :short])
    seconds, cache = timed_pieces(model, ids[:, :length])
    after, _ = timed_pieces(model, ids[:, :short])
    slow, fast = length / seconds.sum(), 2 * short / (before + after).sum()
    print(f"{short:,} tokens: {fast:.0f} tokens/s")
    print(f"{length:,} tokens: {slow:.0f} tokens/s, or {slow / fast:.0%} of that")
    quarters = (f"{1000 * x.mean() / PIECE:.2f}" for x in seconds.tensor_split(4))
    print(f"Milliseconds for a token, by quarter of the text: {', '.join(quarters)}")
    print(f"Cache: {cache_bytes(cache) / 1e6:,.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
