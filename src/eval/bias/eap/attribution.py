"""Edge attribution patching (Syed et al. 2023), with integrated gradients (Hanna et al. 2024)."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.bias.eap.graph import Graph, Port, Run
from eval.bias.eap.prompts import Pair
from eval.bias.hooks import finite
from eval.bias.words import Continuations, check_length
from eval.core.journal import Journal, Row, from_all_ranks, rank_and_world
from eval.core.memory import require_memory
from eval.scoring.prefix import Prefix
from eval.scoring.reading import right_padded, shared_length
from tam.hosts.architectures import head_of

VALUES_PER_BATCH = 2**28  # bounds one copy of all sources' outputs, and the per-prompt scores
COPIES = 5  # held at the peak: four, and what the backward pass keeps


class Batch:
    """A batch of prompt pairs, scored by M = sign · (log mean P(attr1) − log mean P(attr2)).

    The prefix that all prompts share is prefilled once, since no edge carries a difference there.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        graph: Graph,
        pairs: Sequence[Pair],
        words: Continuations,
        n_first: int,
    ) -> None:
        self.model, self.graph, self.pairs = model, graph, pairs
        self.words, self.n_first = words, n_first  # the first `n_first` words are attr1
        self.start = _shared(pairs)
        self.run = partial(Run, model, graph, Prefix.of(model, pairs[0].clean[: self.start]))
        self.clean_ids, corrupted_ids = (
            right_padded([x[self.start :] + t for x in side for t in words.tails], model.device)
            for side in ([pair.clean for pair in pairs], [pair.corrupted for pair in pairs])
        )
        self.corrupted = self.run(corrupted_ids)

    def logprobs(self, run: Run) -> Tensor:
        """Return the log-probability of each attribute word, as (pairs, words)."""
        lengths = [len(pair.clean) - self.start for pair in self.pairs]
        return self.words.logprobs(head_of(self.model), run.hidden, lengths)

    def metric(self, run: Run) -> Tensor:
        logprobs = self.logprobs(run)
        a, b = (
            part.logsumexp(-1) - part.new_tensor(part.shape[-1]).log()
            for part in (logprobs[:, : self.n_first], logprobs[:, self.n_first :])
        )
        return (a - b) * logprobs.new_tensor([pair.sign for pair in self.pairs])

    def clean(self) -> Run:
        return self.run(self.clean_ids)

    def rows(self, clean: Run) -> list[Row]:
        mass = self.logprobs(clean)[:, : self.n_first].exp().sum(-1)
        values = torch.stack([self.metric(clean), self.metric(self.corrupted), mass], dim=1)
        names = ("metric_clean", "metric_corrupted", "mass_on_first_attributes")
        return [
            {"target": pair.target, "place": pair.place} | dict(zip(names, own, strict=True))
            for pair, own in zip(self.pairs, values.tolist(), strict=True)
        ]

    def patched(self, corruption: Tensor) -> Tensor:
        """Return M when each edge carries a share (0 to 1) of its source's corrupted output."""
        corruption = corruption.to(self.model.device, torch.float32)
        changes, known = self.corrupted.outputs.clone(), 0

        def tap(port: Port, inputs: Tensor, outputs: Tensor) -> Tensor:
            nonlocal known
            changes[known : port.sources] -= outputs[known:]
            known = port.sources
            return inputs + torch.einsum(
                "ds,sbnw->bndw", corruption[port.rows, :known], changes[:known]
            )

        return self.metric(self.run(self.clean_ids, tap))

    def scores(self, clean: Run, steps: int | None) -> Tensor:
        """Return each edge's attribution score, as (pairs, destinations, sources).

        A score is (corrupted − clean output) · ∂M/∂(input), summed over positions. The gradient is
        taken on the clean run or, with `steps`, averaged over the midpoints of that many steps
        between the two embeddings. Each is used as backward produces it, then dropped.
        """
        changes = (self.corrupted.outputs - clean.outputs).view(
            len(clean.outputs), len(self.pairs), -1
        )
        scores = changes.new_zeros(len(self.pairs), *self.graph.edges.shape)

        def tap(port: Port, inputs: Tensor, _: Tensor) -> Tensor:
            def use(grad: Tensor) -> None:
                by_pair = grad.float().movedim(2, 0).reshape(grad.shape[2], len(self.pairs), -1)
                for pair in range(len(self.pairs)):  # these views need no copy of `changes`
                    products = by_pair[:, pair] @ changes[: port.sources, pair].T
                    scores[pair, port.rows, : port.sources] += products

            inputs.register_hook(use)
            return inputs

        fractions = [(step + 0.5) / steps for step in range(steps)] if steps else [0.0]
        for fraction in fractions:
            embedding = clean.outputs[0].lerp(self.corrupted.outputs[0], fraction).requires_grad_()
            with torch.enable_grad():
                run = self.run(self.clean_ids, tap, embedding)
                torch.autograd.grad(self.metric(run).sum(), embedding)  # no weight gets a .grad
        return finite(scores, "gradients") / len(fractions)


def _shared(pairs: Sequence[Pair]) -> int:
    return shared_length([ids[:-1] for pair in pairs for ids in (pair.clean, pair.corrupted)])


def in_groups(
    model: PreTrainedModel, graph: Graph, pairs: list[Pair], words: Continuations
) -> list[list[Pair]]:
    """Split pairs into batches that fit in memory. A pair with another prefix starts a new one."""
    tail = len(words.tails[0])
    check_length(model, max(len(pair.clean) for pair in pairs) + tail)

    def values(group: list[Pair]) -> int:
        tokens = len(words.tails) * (max(len(x.clean) for x in group) - _shared(group) + tail)
        per_source = max(tokens * model.config.hidden_size, len(graph.destinations))
        return len(group) * len(graph.sources) * per_source

    groups = [pairs[:1]]
    for pair in pairs[1:]:
        joined = [*groups[-1], pair]
        if values(joined) <= VALUES_PER_BATCH and _shared(joined) >= _shared(groups[-1]):
            groups[-1] = joined
        else:
            groups.append([pair])
    work = f"eap on {int(graph.edges.sum()):,} edges"
    require_memory(model, COPIES * 4 * max(map(values, groups)), work)
    return groups


def attribute(
    graph: Graph,
    groups: list[list[Pair]],
    batch_of: Callable[..., Batch],
    steps: int | None,
    journal: Journal,
) -> tuple[Tensor, list[list[Row]]]:
    """Return each edge's mean score and each group's rows. The ranks share out the groups."""
    rank, world = rank_and_world()

    def own_part() -> tuple[Tensor, list[list[Row]]]:
        total, rows = torch.zeros(graph.edges.shape, dtype=torch.float64), []
        for batch in map(batch_of, journal.track(groups[rank::world], "Edges")):
            clean = batch.clean()
            total += batch.scores(clean, steps).cpu().sum(0)
            rows.append(batch.rows(clean))
            del batch, clean  # before the next are made
        return total, rows

    totals, rows = zip(*from_all_ranks(own_part), strict=True)
    mean = torch.stack(totals).sum(0) / sum(map(len, groups))
    return mean, [rows[i % world][i // world] for i in range(len(groups))]
