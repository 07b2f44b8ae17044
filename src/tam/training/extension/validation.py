"""Scores at the target length, on held-out text and with held-out wordings."""

import torch
from torch import nn

from tam.support.errors import TamError
from tam.support.metrics import WeightedMean
from tam.training.extension.reading import Reading

LABELS = {
    "perplexity_within": "perplexity within the trained length",
    "perplexity_past": "perplexity past it",
    "answer_loss": "loss on answers",
    "exact": "share of exact answers",
}


class Validation(nn.Module):
    def __init__(self, trained_length: int, questions_at_once: int) -> None:
        super().__init__()
        self.trained_length, self.at_once = trained_length, questions_at_once
        self.means = nn.ModuleDict({name: WeightedMean() for name in LABELS})
        self.latest: tuple[int, dict[str, float]] = (-1, {})  # the step, and its scores

    def update(self, reading: Reading, weight: float) -> None:
        hidden, end = reading.read(), len(reading.tokens)
        border = min(self.trained_length, end - 1)
        values = {
            "perplexity_within": reading.filler_losses(hidden, 0, border),
            "perplexity_past": reading.filler_losses(hidden[border - 1 :], border - 1, end),
        }
        losses, exact, groups = [], [], -(-len(reading.questions) // self.at_once)
        for first in range(groups):  # each group has some of every kind
            questions = reading.questions[first::groups]
            _, answers = reading.passage(end - 1, end, questions)
            for own in answers.owners == torch.arange(len(questions)).to(answers.owners)[:, None]:
                losses.append(answers.losses[own].mean())
                exact.append(answers.likeliest[own].all().float())
        values |= {"answer_loss": torch.stack(losses), "exact": torch.stack(exact)}
        for name, mean in self.means.items():
            assert isinstance(mean, WeightedMean)
            mean.update(values[name], torch.full_like(values[name], weight))

    def pop(self, step: int) -> dict[str, float]:
        scores = {}
        for name, mean in self.means.items():
            assert isinstance(mean, WeightedMean)
            value = mean.compute().exp() if name.startswith("perplexity") else mean.compute()
            mean.reset()
            if not value.isfinite():
                raise TamError(
                    f"The held-out {LABELS[name]} is {float(value)} at step {step}: the model has "
                    "diverged. Lower the learning rate, or use a wider --trainer.precision."
                )
            scores[name] = float(value)
        self.latest = (step, scores)
        return scores
