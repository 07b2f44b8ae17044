"""Training a converted model to predict what the untouched model predicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tam.support.errors import TamError
from tam.support.metrics import WeightedMean
from tam.training.base import LanguageModelModule
from tam.training.batches import Batch, held_out_weights
from tam.training.held_out import Scores
from tam.training.hosted import HostedModule
from tam.training.losses import distillation_losses
from tam.training.schedule import Optimizer
from tam.training.sharding import FSDP2Strategy


class DistillingModule(HostedModule, LanguageModelModule):
    """A run whose loss mixes the KL divergence from the untouched model with the text's own loss.

    `distillation` is the divergence's weight. At 0 the untouched model is never run.
    """

    def __init__(
        self, phases: list[tuple[str, int, float]], optimizer: Optimizer, distillation: float
    ) -> None:
        super().__init__(phases, optimizer)
        self.distillation = distillation
        self.held_out_divergence = WeightedMean()

    @property
    def starts_as_teacher(self) -> bool:
        raise NotImplementedError

    @property
    def stays_untouched(self) -> bool:
        """True if the model starts as its teacher, and has nothing else to learn from.

        Such a control takes no step. Adam would scale rounding errors up to whole steps, and a
        control that they had spoiled would flatter the run that it is compared with.
        """
        return self.distillation == 1 and self.starts_as_teacher

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        if not self.distillation:
            return super().training_step(batch)
        if self.stays_untouched:
            return {"loss": (zero := self.zero_loss()), "train/loss": zero.detach()}
        self.switch_dropout_on()
        text, divergence = (x.mean() for x in self._distillation_losses(batch))
        loss = self._mixed(text, divergence)
        logged = {"train/loss": loss, "train/divergence": divergence, "train/lm_loss": text}
        return {"loss": loss} | {name: x.detach() for name, x in logged.items()}

    def zero_loss(self) -> Tensor:
        """Return a 0 that gives each trained weight a gradient, since DDP waits for them all."""
        zero = torch.zeros((), device=self.device, requires_grad=True)
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            return zero + 0
        return sum((p.flatten()[0] * 0 for p in self.trained_parameters().values()), zero)

    def _distillation_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        tokens, learned = batch["tokens"], batch.get("learned")
        return distillation_losses(self.model, self.untouched(), tokens, learned)

    def _mixed(self, text: Any, divergence: Any) -> Any:
        return (1 - self.distillation) * text + self.distillation * divergence

    def validation_step(self, batch: Batch) -> None:
        if not self.distillation:
            return super().validation_step(batch)
        text, divergence = self._distillation_losses(batch)
        self.held_out_loss.update(text, held_out_weights(batch))
        self.held_out_divergence.update(divergence, held_out_weights(batch))

    def pop_scores(self) -> Scores:
        scores = super().pop_scores()
        if self.distillation:  # rounding can take it just below 0
            scores["divergence"] = max(0.0, self.pop_loss(self.held_out_divergence))
        return scores

    def objective(self, scores: Scores) -> float:
        return self._mixed(scores["loss"], scores.get("divergence", 0.0))

    def scoring_conditions(self) -> list[object]:
        return [*super().scoring_conditions(), float(self.distillation)]

    def held_out_table(self, stages: Mapping[str, Scores]) -> list[str]:
        title, *rows = super().held_out_table(stages)
        if not self.distillation:
            return [title, *rows]
        scores = zip(rows, stages.values(), strict=True)
        title += ", and KL divergence from the untouched model"
        return [title, *(f"{row}{x['divergence']:10.4f}" for row, x in scores)]

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["distillation"] = self.distillation
        if self.distillation:
            content["training"]["runs"][-1]["distillation"] = self.distillation

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(content)
        if self.trainer.state.fn == "fit":
            self._check_same_loss(content)

    def _check_same_loss(self, content: Mapping[str, Any]) -> None:
        """Raise if the second phase has begun with another loss.

        A checkpoint that records no weight is held to 0 even during transfer: its run never chose
        distillation, and its config file may have gained that setting since.
        """
        saved = content.get("distillation", 0.0)
        has_begun = content.get("global_step", 0) > self.phases[-1].start
        if saved != self.distillation and (
            (has_begun and self.phases[-1].name == "lm") or "distillation" not in content
        ):
            raise TamError(
                f"--ckpt_path is of a run with model.distillation {saved:g}, not "
                f"{self.distillation:g}. Add --model.distillation {saved:g} to resume it, or start "
                "a new run without --ckpt_path."
            )
