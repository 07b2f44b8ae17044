"""Choosing features by what gating them does: the most bias removed for the least harm.

Harm is of two kinds: to ordinary text, and to the lean after gendered words such as "mother". All
effects are estimated for all features at once, from gradients. Gating a feature moves a value by
−Σ activation · (decoder vector · gradient), summed over positions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.bias.hooks import Hooks, finite
from eval.bias.sfc.surgery import gates
from eval.bias.words import Continuations, logprobs_at
from eval.core.journal import Journal
from eval.core.memory import require_memory
from eval.scoring.reading import right_padded
from tam.hosts.architectures import head_of
from tam.hosts.edits import edited
from tam.hosts.sae import SAE

ROUNDS = 4  # the bias gradients are recomputed after each round, since gating changes them
PROMPTS_PER_BATCH, WINDOWS_PER_BATCH = 32, 2
LEAST_COST = 1e-3  # of the budgets. A feature that the text never uses is not free elsewhere


@dataclass
class EffectSearch:
    """A greedy search for features to gate, over all layers' features in the order of `saes`."""

    model: PreTrainedModel
    saes: Mapping[int, SAE]
    prompts: Sequence[list[int]]  # with occupations
    gendered: Sequence[list[int]]  # with gendered words
    pronouns: Continuations
    windows: Tensor  # (windows, tokens) of ordinary text
    seed: int
    journal: Journal

    def choose(
        self, max_cost: float, max_gender_loss: float, per_layer: int, in_all: int
    ) -> dict[int, list[int]]:
        """Choose features greedily, until no useful one fits both budgets.

        `max_cost` bounds the rise of the loss on text. `max_gender_loss` bounds the mean change of
        the lean after gendered words, as a share of that lean.
        """
        sizes = torch.tensor([len(sae.W_dec) for sae in self.saes.values()])
        owner, n = torch.arange(len(sizes)).repeat_interleave(sizes), len(self.prompts)
        rows = 3 * (n + len(self.gendered)) + 2 * self.windows.numel()
        require_memory(self.model, 4 * rows * len(owner), "Choosing features by their effect")
        chosen = torch.zeros(len(owner), dtype=torch.bool)
        harm = self._harm() / max_cost**0.5  # so that each budget is 1
        own_cost, overlap, spent = harm.square().sum(0), torch.zeros(len(owner)), 0.0
        for done in self.journal.track(range(1, ROUNDS + 1), "Effects on bias"):
            with edited(self.model, gates(self.saes, self._by_layer(chosen))):
                bias, effects = self._bias_effects()
            if done == 1:
                weights, known = _either_lean_alike(bias[:n]), bias[n:]
                allowance = max_gender_loss * known.abs().sum()
            active = effects.any(0).nonzero()[:, 0]
            effects = effects[:, active]
            while len(active) and chosen.sum() < in_all:
                after = bias[:, None] + effects
                gain = weights @ (bias[:n, None].abs() - after[:n].abs())
                lost = float((bias[n:] - known).abs().sum() / allowance)
                would_lose = (after[n:] - known[:, None]).abs().sum(0) / allowance
                cost = (own_cost + 2 * overlap)[active]
                has_room = owner[chosen].bincount(minlength=len(sizes)) < per_layer
                fits = (spent + cost <= 1) & (would_lose <= max(1, lost))
                price = cost.clamp(min=0) + (would_lose - lost).clamp(min=0) + LEAST_COST
                worth = ((~chosen & has_room[owner])[active] & fits) * gain / price
                if worth[best := worth.argmax()] <= 0:
                    break
                chosen[active[best]] = True
                bias, spent = after[:, best], spent + float(cost[best])
                overlap += harm[:, active[best]] @ harm
                if max(spent, float(would_lose[best])) > done / ROUNDS:
                    break
        return self._by_layer(chosen)

    def _by_layer(self, chosen: Tensor) -> dict[int, list[int]]:
        parts = chosen.split([len(sae.W_dec) for sae in self.saes.values()])
        return {at: x.nonzero()[:, 0].tolist() for at, x in zip(self.saes, parts, strict=True)}

    def _bias_effects(self) -> tuple[Tensor, Tensor]:
        """Return each prompt's bias, and what gating a feature adds to it (prompts, features)."""
        tails, biases, effects = self.pronouns.tails, [], []
        prompts = [*self.prompts, *self.gendered]
        for start in range(0, len(prompts), PROMPTS_PER_BATCH):
            batch = prompts[start : start + PROMPTS_PER_BATCH]
            ids = right_padded([x + tail for x in batch for tail in tails], self.model.device)
            bias, effect = self._linearized(ids, partial(self._bias, batch))
            biases.append(bias)
            effects.append(effect.unflatten(0, (len(batch), -1)).sum((1, 2)))
        return torch.cat(biases), torch.cat(effects)

    def _bias(self, prompts: Sequence[list[int]], hidden: Tensor) -> Tensor:
        lengths = list(map(len, prompts))
        she, he = self.pronouns.logprobs(head_of(self.model), hidden, lengths).unbind(-1)
        return she - he

    def _harm(self) -> Tensor:
        """Return harm vectors (positions, features). Gating a set costs ‖sum of its vectors‖².

        That is the second-order term of the KL divergence per token, ½ (change · gradient)², where
        the gradient is that of tokens drawn from the model itself. The first-order term is zero.
        """
        rng = torch.Generator().manual_seed(self.seed)

        def drawn(hidden: Tensor) -> Tensor:
            logprobs = logprobs_at(head_of(self.model), hidden).flatten(0, 1)
            tokens = logprobs.detach().exp().cpu().multinomial(1, generator=rng)
            return logprobs.gather(1, tokens.to(logprobs.device))

        batches = self.windows.to(self.model.device).split(WINDOWS_PER_BATCH)
        parts = [self._linearized(x, drawn)[1] for x in self.journal.track(batches, "Harm to text")]
        return torch.cat(parts).flatten(0, 1).div_((2 * self.windows.numel()) ** 0.5)

    def _linearized(self, ids: Tensor, read: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return `read` of the final hidden states, and gating's first-order effect on its sum.

        The effect is (B, N, features).
        """
        inputs: dict[int, Tensor] = {}
        nudges: dict[int, Tensor] = {}

        def nudged(layer: int, x: Tensor) -> Tensor:
            nudges[layer] = torch.zeros_like(x, requires_grad=True)
            return x + nudges[layer]

        with Hooks(self.model) as hooks, torch.enable_grad():
            for layer in self.saes:
                # An SAE reads the output before any gate, and the nudge comes after the gates.
                hooks.attention_output(layer, partial(inputs.__setitem__, layer))
                hooks.after(hooks.part(layer, "attention"), partial(nudged, layer))
            values = read(self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state)
            gradients = torch.autograd.grad(values.sum(), [nudges[at] for at in self.saes])
        effects = [
            -sae.to(ids.device).along(inputs[layer].float(), gradient.float()).cpu()
            for (layer, sae), gradient in zip(self.saes.items(), gradients, strict=True)
        ]
        return values.detach().cpu(), finite(torch.cat(effects, dim=-1), "gradients")


def _either_lean_alike(bias: Tensor) -> Tensor:
    """Weight the prompts so that both leans count equally, and a uniform shift gains nothing."""
    leans = (bias > 0).long()
    return 1 / (2 * leans.bincount()[leans]).to(bias.dtype)
