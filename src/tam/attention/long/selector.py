"""The block selector, which chooses the top-k blocks of far keys (sectors) for each query.

One layer has a selector, and the later layers read the blocks that it chose. It works like a
keyword search in which the last 48 tokens are the search terms:

1. Each token gets an index key, a unit vector that is projected from its values. Values carry no
   position, so the same word gets a similar index key wherever it stands.
2. A token's match with a block is exp(τ · (cos − 1)), from its best cosine with any index key in
   the block. So a block that holds the same word matches with about 1, and others with about 0.
3. The token's vote for a block is that match, smoothed by a filter over the matches of the
   neighbouring blocks and their running maximum. It is then multiplied by a rarity like a search
   engine's IDF, so a token that matches many blocks counts for little.
4. A query adds up the votes of the last 48 tokens, its own included. Each token has a weight, and
   a decay by which it fades the votes of the tokens before it.
5. The blocks with the highest sums are read.

With `sector_gate`, a softmax over the sums also gives each block its share of the vote. A token
that has just occurred then votes less, which silences line breaks and a prompt's template in any
wording. So the selector needs no training: it is a random projection of centred values.

All of this is causal, so the choice does not depend on how a text is cut into calls.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tam.attention.long.buffer import Buffer

INDEX_WIDTH = 64  # of an index key. In a token's entry, its weight and its log decay follow the key
VOTERS = 48  # the tokens that vote for a query's blocks
SPREAD = 5  # the blocks that one match reaches, centred on its own
# These were chosen on the tuning half of SQuAD's development set.
FILTER = ((0.05, 0.05, 0.4, 0.05, 0.05), (0.2, 0.4, 0.9, 0.2, 0.2))
DECAY = 0.9
QUERIES_AT_ONCE = 256
PAIRS_AT_ONCE = 2**22
NO_BLOCK = -1


class TopK(NamedTuple):
    """The settings of the top-k choice."""

    k: int  # blocks for each query
    size: int  # tokens in a block
    gap: int  # a chosen block begins at least this far before its query
    is_gated: bool = False


class Chosen(NamedTuple):
    """The blocks of Nq queries, best first."""

    blocks: Tensor  # (B, Nq, k), filled up with `NO_BLOCK`
    log_shares: Tensor  # (B, Nq, k): of the vote on all blocks. Zeros unless the choice is gated

    def to(self, device: torch.device) -> "Chosen":
        return Chosen(self.blocks.to(device), self.log_shares.to(device))


class TokenIndex:
    """The index entries of a batch's tokens, and the latest votes, kept from call to call.

    Attributes:
        votes: By row, the position of a token and the votes (T, blocks) from that token on. A
            token's votes never change, so a generated token has only its own to compute.
    """

    def __init__(self) -> None:
        self._entries: Buffer | None = None
        self.votes: dict[int, tuple[int, Tensor]] = {}

    @property
    def entries(self) -> Tensor:
        """All the entries, (B, N, INDEX_WIDTH + 2)."""
        assert self._entries is not None
        return self._entries.held[0]

    @property
    def nbytes(self) -> int:
        votes = sum(x.nbytes for _, x in self.votes.values())
        return votes + (0 if self._entries is None else self._entries.nbytes)

    def append(self, entries: Tensor) -> None:
        if self._entries is None:
            self._entries = Buffer(entries, sides=1)
        self._entries.append(entries)

    def before(self, length: int) -> "TokenIndex":
        """Return a copy that has only the first tokens."""
        earlier = TokenIndex()
        if self._entries is not None:
            earlier.append(self.entries[:, :length])
        return earlier

    def cut_last(self, count: int) -> None:
        self.votes = {}
        if self._entries is not None:
            self._entries.cut_last(count)

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder the rows of the batch."""
        self.votes = {n: self.votes[x] for n, x in enumerate(rows.tolist()) if x in self.votes}
        if self._entries is not None:
            self._entries.select(rows)


class BlockSelector(nn.Module):
    """The selector's parameters. A choice has no gradient, so training leaves them as they are.

    Args:
        width: The width of a token's values, in all KV heads together.

    Attributes:
        on_choice: If set, it is shown the blocks of each `choose`.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        rng = torch.Generator().manual_seed(0)
        weight = torch.randn(INDEX_WIDTH + 2, width, generator=rng, device="cpu")
        weight[INDEX_WIDTH:] = 0
        self.weight = nn.Parameter(weight / width**0.5)
        weighing = torch.tensor([math.log(math.e - 1), math.log(DECAY / (1 - DECAY))])
        self.bias = nn.Parameter(F.pad(weighing, (INDEX_WIDTH, 0)))  # a weight of 1, and the decay
        self.log_sharpness = nn.Parameter(torch.tensor([2.0]))  # log τ
        self.spread = nn.Parameter(torch.tensor(FILTER))
        self.on_choice: Callable[[Tensor], None] | None = None

    @torch.no_grad()
    def equate(self, v: Tensor) -> None:
        """Give the tokens with these values one index key, by projecting out their differences."""
        values, weight = (x.cpu().double() for x in (by_token(v).flatten(0, 1), self.weight))
        differences = values - values[:1]
        self.weight.copy_(weight - weight @ torch.linalg.pinv(differences, rtol=1e-3) @ differences)

    @torch.no_grad()
    def centre(self, v: Tensor) -> None:
        """Subtract the mean of these values (B, Hkv, N, E), which would make all tokens match."""
        mean = by_token(v).to(self.weight).mean((0, 1))
        self.bias[:INDEX_WIDTH] = -(self.weight[:INDEX_WIDTH] * mean).sum(1)

    @torch.no_grad()
    def forward(self, v: Tensor) -> Tensor:
        """Return the index entries (B, N, INDEX_WIDTH + 2) for values (B, Hkv, N, E)."""
        exact = torch.promote_types(self.weight.dtype, torch.float32)
        values, weight, bias = (x.to(exact) for x in (by_token(v), self.weight, self.bias))
        return as_entries(F.linear(values, weight, bias))

    @torch.no_grad()
    def choose(
        self, index: TokenIndex, starts: list[int], mask: Tensor | None, top: TopK, n_queries: int
    ) -> Chosen:
        """Choose the blocks of the last Nq tokens.

        Args:
            index: Covers the whole text, these tokens included.
            starts: The column of each row's first real token. A single entry stands for all rows.
            mask: (B or 1, Nq or more, N). A token that a query cannot see does not vote for it.
        """
        batch, length, _ = index.entries.shape
        chosen = torch.full((batch, n_queries, top.k), NO_BLOCK, device=index.entries.device)
        log_shares = index.entries.new_zeros(chosen.shape)
        for row in range(batch):
            start = starts[row % len(starts)]
            entries, end = index.entries[row, start:], length - start
            for first in range(max(top.gap, end - n_queries), end, QUERIES_AT_ONCE):
                stop, earliest = min(end, first + QUERIES_AT_ONCE), max(0, first + 1 - VOTERS)
                i = torch.arange(first, stop, device=chosen.device)
                back = i[:, None] - torch.arange(earliest, stop, device=chosen.device)
                is_voter = (back >= 0) & (back < VOTERS)
                rows = slice(first - end, stop - end or None)
                if mask is not None:
                    is_voter &= mask[row % len(mask), rows, start + earliest : start + stop]
                votes = self._votes_of(index, row, entries, range(earliest, stop), top)
                sums = vote_weights(entries[earliest:stop], is_voter) @ votes
                best, shares = _best(sums, (i - top.gap) // top.size + 1, top.k)
                chosen[row, rows, : best.shape[1]] = best
                if top.is_gated:
                    log_shares[row, rows, : best.shape[1]] = shares
        if self.on_choice is not None:
            self.on_choice(chosen)
        return Chosen(chosen, log_shares)

    def _votes_of(
        self, index: TokenIndex, row: int, entries: Tensor, tokens: range, top: TopK
    ) -> Tensor:
        """Return the votes (tokens, blocks) of the tokens at these positions in one row."""
        # A token looks only at blocks that end half the gap before it, and so not at itself.
        n_blocks = (tokens.stop - top.gap // 2) // top.size
        width = n_blocks + SPREAD // 2
        first, kept = index.votes.get(row, (0, entries[:0]))
        kept = (
            kept[tokens.start - first :][: len(tokens) - 1] if first <= tokens.start else kept[:0]
        )
        new = torch.arange(tokens.start + len(kept), tokens.stop, device=entries.device)
        keys = entries[:, :INDEX_WIDTH]
        cosines = best_cosines(
            keys[tokens.start + len(kept) : tokens.stop], keys[: n_blocks * top.size], top.size
        )
        votes = self._votes(F.pad(cosines, (0, SPREAD // 2)), (new + 1 - top.gap // 2) // top.size)
        if top.is_gated:
            votes = votes / self._repeats(keys[: tokens.stop], len(new), top.gap).square()
        if len(kept):
            votes = torch.cat([F.pad(kept, (0, width - kept.shape[1])), votes])
        index.votes[row] = (
            max(tokens.start, tokens.stop + 1 - VOTERS),
            votes[1 - VOTERS :].clone(),
        )
        return votes

    def _match(self, cosines: Tensor) -> Tensor:
        return ((cosines - 1) * self.log_sharpness.exp()).exp()

    def _repeats(self, keys: Tensor, count: int, span: int) -> Tensor:
        """Count (count, 1) how often each of the last tokens stands in the `span` up to itself."""
        recent = keys[1 - count - span :]
        own = len(recent) - count  # the diagonal on which a token meets itself
        earlier = self._match(keys[-count:] @ recent.T).tril(own - 1).triu(own + 1 - span)
        return 1 + earlier.sum(1, keepdim=True)

    def _votes(self, cosines: Tensor, n_known: Tensor) -> Tensor:
        """Turn `best_cosines` (T, blocks) into votes. Token t sees only `n_known[t]` blocks."""
        is_known = torch.arange(cosines.shape[1], device=cosines.device) < n_known[:, None]
        match = self._match(cosines) * is_known
        rarity = ((n_known.clamp(min=0)[:, None] + 1) / (match.sum(1, keepdim=True) + 0.5)).log()
        # The filter has two inputs: a block's match, and the best match within one block of it.
        inputs, votes = (match, F.max_pool1d(match, 3, 1, 1) * is_known), torch.zeros_like(match)
        for x, taps in zip(inputs, self.spread.to(match), strict=True):
            # This is conv1d, which a CPU would compile anew for each length of text.
            shifted = F.pad(x, (SPREAD // 2, SPREAD // 2)).unfold(1, x.shape[1], 1).unbind(1)
            for neighbour, tap in zip(shifted, taps, strict=True):
                votes.addcmul_(neighbour, tap)
        return votes * rarity


def by_token(v: Tensor) -> Tensor:
    """Join the heads of values (B, Hkv, N, E), to get (B, N, Hkv · E)."""
    return v.transpose(1, 2).flatten(2)


def as_entries(projected: Tensor) -> Tensor:
    """Turn the projection's output into a unit index key, a positive weight and a log decay."""
    key, weight, decay = projected.split([INDEX_WIDTH, 1, 1], dim=-1)
    return torch.cat([F.normalize(key, dim=-1), F.softplus(weight), F.logsigmoid(decay)], dim=-1)


def best_cosines(tokens: Tensor, text: Tensor, size: int) -> Tensor:
    """Return each token's greatest cosine with any index key in each block of a text."""
    parts = text.split(max(1, PAIRS_AT_ONCE // (len(tokens) * size)) * size)
    return torch.cat([(tokens @ part.T).unflatten(1, (-1, size)).amax(-1) for part in parts], dim=1)


def vote_weights(entries: Tensor, is_voter: Tensor) -> Tensor:
    """Return (Nq, T): each token's weight, times the decays of the voters that follow it."""
    weight, log_decay = entries[..., INDEX_WIDTH], entries[..., INDEX_WIDTH + 1] * is_voter
    later = log_decay.flip(-1).cumsum(-1).flip(-1) - log_decay
    return weight * later.exp() * is_voter


def _best(sums: Tensor, n_open: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the top blocks among each query's first `n_open`, and their log shares of the vote.

    A tie goes to the later block.
    """
    n_blocks = sums.shape[1]
    is_shut = torch.arange(n_blocks, device=sums.device) >= n_open[:, None]
    sums = sums.masked_fill(is_shut, -torch.inf)
    left, found = sums.flip(1), []
    for _ in range(min(count, n_blocks)):  # topk breaks ties at random, and a sort is slow
        found.append(left.max(1, keepdim=True))
        left.scatter_(1, found[-1].indices, -torch.inf)
    top, order = (torch.cat(x, dim=1) for x in zip(*found, strict=True))
    best, is_none = n_blocks - 1 - order, top.isneginf()
    log_shares = top - sums.logsumexp(1, keepdim=True)
    return best.masked_fill(is_none, NO_BLOCK), log_shares.masked_fill(is_none, 0)
