"""Any evaluator as a Lightning callback."""

import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from eval.core.parsing import evaluator
from eval.core.results import describe
from eval.output.folder import run_into
from tam.support.errors import TamError, check_whole
from tam.training.monitor import log_scalars, tensorboards
from tam.training.sharding import gathered


class EvaluatorCallback(Callback):
    """Runs an evaluator under `fit`, `validate` and `test`, and leaves training untouched.

    Headline scores go to TensorBoard as NAME/METRIC, and the untouched model's as
    NAME_untouched/METRIC. The rest are grouped last, in ~NAME_details. Result files go to
    `evaluations/` in the run's log folder. The LightningModule needs the
    attributes `model` and `tokenizer`. If the evaluator fails once training has begun, training
    goes on, and the error is raised after the last checkpoint has been saved.

    Args:
        task: A task of evaluate.py, such as mmlu.
        settings: Its flags, without the dashes.
        every_n_steps: Steps between evaluations. The end of training is always evaluated.
        before_training: Also evaluate before the first step.
        untouched: Also evaluate the host with its original attention, once.
        name: Tells two callbacks of one task apart. None: the task.
    """

    def __init__(
        self,
        task: str,
        settings: dict[str, Any] | None = None,
        every_n_steps: int | None = None,
        before_training: bool = True,
        untouched: bool = True,
        name: str | None = None,
    ) -> None:
        if every_n_steps is not None:
            check_whole("every_n_steps", every_n_steps)
        self.evaluator = evaluator(task, **(settings or {}))
        self.every_n_steps, self.name = every_n_steps, name or task
        self.before_training, self.untouched = before_training, untouched
        self.metrics: dict[str, float] = {}  # the latest
        self._baseline: dict[str, float] | None = None
        self._last_step = 0
        self._failure: TamError | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        source = getattr(pl_module, "source", None)
        with isolate_rng():  # bad data should stop a run now, not at its first evaluation
            self.evaluator.prepare(source and source.config)
        if (tokenizer := getattr(pl_module, "tokenizer", None)) is not None:
            self.evaluator.check_tokenizer(tokenizer)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._last_step = trainer.global_step
        if self.before_training and trainer.global_step == 0:
            self._evaluate(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        step = trainer.global_step
        due = step == trainer.max_steps or (self.every_n_steps and step % self.every_n_steps == 0)
        if due and step > self._last_step:
            self._evaluate_or_put_off(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step > self._last_step:
            self._evaluate_or_put_off(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._evaluate(trainer, pl_module)
            headline = {k: v for k, v in self.metrics.items() if k in self.evaluator.headline}
            pl_module.log_dict(_named(self.name, headline), logger=False, sync_dist=True)

    on_test_epoch_end = on_validation_epoch_end

    def _evaluate_or_put_off(self, trainer: Trainer, module: Any) -> None:
        try:
            self._evaluate(trainer, module)
        except TamError as error:
            message = f"The {self.name} callback failed at step {trainer.global_step}: {error}"
            warnings.warn(f"{message} Training goes on.", stacklevel=2)
            self._failure = TamError(f"{message} Training itself is complete.")

    def _evaluate(self, trainer: Trainer, module: Any) -> None:
        self._last_step = trainer.global_step
        with isolate_rng(), gathered(module):
            if self.untouched and self._baseline is None and hasattr(module, "untouched"):
                self._baseline = self._run(trainer, module, untouched=True)
            self.metrics = self._run(trainer, module, untouched=False)
        baseline = self._curves(f"{self.name}_untouched", self._baseline or {})
        log_scalars(trainer, self._curves(self.name, self.metrics) | baseline)

    def _curves(self, group: str, metrics: dict[str, float]) -> dict[str, float]:
        task = self.evaluator
        chief = [name for name in task.headline if name in metrics] or task.reported(metrics)
        chief += [task.metric(name).logarithm or name for name in chief]
        return {
            f"{group if name in chief else f'~{group}_details'}/{name}": float(metrics[name])
            for name in task.listed(metrics)
        }

    def _run(self, trainer: Trainer, module: Any, untouched: bool) -> dict[str, float]:
        stage = "untouched" if untouched else f"step_{trainer.global_step}"
        folder = Path(trainer.log_dir or trainer.default_root_dir, "evaluations", stage)
        if self.name != self.evaluator.task:
            folder /= self.name
        with module.untouched() if untouched else nullcontext():
            model = module.model
            source = f"{model.name_or_path or 'from scratch'} ({stage})"
            revision = module.source.revision if hasattr(module, "source") else None
            description = describe(model, source, tuned=not untouched, revision=revision)
            result, _ = run_into(
                folder, self.evaluator, model, module.tokenizer, description,
                resumable=False, quiet=True,
            )  # fmt: skip
        group = f"{self.name}_untouched" if untouched else self.name
        for writer in tensorboards(trainer):
            for stem, draw in result.figures.items():
                writer.add_figure(f"{group}/{stem}", draw(), trainer.global_step, close=False)
        return result.metrics


def _named(group: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{group}/{name}": float(value) for name, value in metrics.items()}
