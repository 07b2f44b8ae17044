"""Training a low-rank edit that removes the gender stereotype of occupations, and keeps gender.

The aim follows Limisiewicz et al. 2025, "Dual Debiasing": "the nurse" should lean to neither
pronoun, while "the mother" keeps its lean to "she". The base model stays frozen.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eval.bias import gender
from eval.bias.cma.mediation import PRONOUNS
from eval.bias.frozen_host import FrozenHostModule
from eval.bias.words import Continuations, word_ids
from eval.scoring.reading import right_padded
from tam.hosts.architectures import architecture_of, head_of
from tam.hosts.edits import LowRankEdit, attach_edit
from tam.hosts.replace import layer_indices
from tam.models import plans
from tam.models.identity import identity
from tam.models.opening import open_model
from tam.models.provenance import made_on
from tam.support.errors import TamError, check_nonnegative, check_whole
from tam.support.files import set_aside, write_json
from tam.support.metrics import WeightedMean
from tam.support.modes import swapped
from tam.training.batches import Batch
from tam.training.losses import language_model_loss
from tam.training.schedule import Optimizer

PLAN_FILE = "surgery_plan.json"
PROMPTS_AT_ONCE = 64

Prompts = Sequence[list[int]]


class Debiasing(FrozenHostModule):
    """Train a small edit of one layer's output, and save it as a surgery plan in the run's folder.

    The lean is log P("she") − log P("he") after a prompt. The loss is the squared lean after
    occupations, plus penalties for changing anything else.

    Args:
        host: Hub id, folder or checkpoint of the model, converted or not.
        layer: The block whose output is edited. On GPT-2, the first does best.
        rank: The rank of the edit.
        steps: Training steps.
        lr: Peak learning rate.
        prompts: Prompts with an occupation in each step. Half as many have a gendered word.
        gender_weight: Weight of the squared change in the lean after gendered words.
        text_weight: Weight of the KL divergence from the untouched model on the data's text.
        occupations: A file of occupations to train on, as cma takes it. None gives a built-in list.
            Those that sfc tests on by default, and those used for validation, are left out.
        bfloat16_linear: Multiply in bfloat16 in the linear layers, which some CPUs do faster.
        optimizer: AdamW and the shape of the schedule.
    """

    def __init__(
        self,
        host: str,
        layer: int = 0,
        rank: int = 8,
        steps: int = 100,
        lr: float = 0.05,
        prompts: int = 16,
        gender_weight: float = 2.0,
        text_weight: float = 30.0,
        occupations: str | None = None,
        bfloat16_linear: bool = False,
        optimizer: Optimizer = Optimizer(),  # noqa: B008
    ) -> None:
        for name, count, least in (("rank", rank, 1), ("steps", steps, 1), ("prompts", prompts, 2)):
            check_whole(f"model.{name}", count, least)
        rates = {"lr": lr, "gender_weight": gender_weight, "text_weight": text_weight}
        for name, value in rates.items():
            check_nonnegative(f"model.{name}", value)
        super().__init__([("debias", steps, lr)], optimizer)
        self.source = open_model(host)
        config, self.tokenizer = self.source.config, self.source.tokenizer
        architecture_of(config, "Debiasing")
        (self.layer,) = layer_indices([layer], config.num_hidden_layers, "model.layer")
        self.settings = {"host": host, "layer": layer, "rank": rank, "steps": steps, **rates}
        self.rank, self.n_prompts, self.bfloat16_linear = rank, prompts, bfloat16_linear
        self.gender_weight, self.text_weight = gender_weight, text_weight
        given = gender.neutral_occupations(occupations) if occupations else None
        held_out = (*gender.VALIDATION.occupations, *gender.TEST.occupations)
        self.occupations = gender.without(
            gender.TRAINING.occupations if given is None else given, held_out
        )
        if not self.occupations:
            raise TamError(f"All of model.occupations {occupations} are held out. Give others.")
        self.pronouns = Continuations.of(word_ids(self.tokenizer, word) for word in PRONOUNS)
        self.held_out_loss = WeightedMean()

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        super().configure_model()
        edit = LowRankEdit(self.layer, self.model.config.hidden_size, self.rank)
        attach_edit(self.model, edit)
        self._edits = (edit,)  # in a tuple, since the model already holds it as a submodule

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with swapped(self._edits[0], "is_on", False):
            yield

    def _logprobs(self, prompts: Prompts) -> Tensor:
        """Return the log-probabilities (prompts, 2) of "she" and "he" after each prompt."""
        found = []
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            batch = prompts[start : start + PROMPTS_AT_ONCE]
            rows = [prompt + tail for prompt in batch for tail in self.pronouns.tails]
            hidden = self._hidden(right_padded(rows, self.model.device))
            found.append(self.pronouns.logprobs(head_of(self.model), hidden, [*map(len, batch)]))
        return torch.cat(found)

    def _hidden(self, ids: Tensor) -> Tensor:
        return self.model.eval().base_model(input_ids=ids, use_cache=False).last_hidden_state

    @cached_property
    def _examples(self) -> tuple[Prompts, Tensor]:
        """All prompts, those with occupations first, and the untouched model's `_logprobs`."""
        words = gender.TRAINING
        prompts = words.prompts(self.tokenizer, [*self.occupations, *words.gendered_words])
        with torch.no_grad(), self.untouched():
            return prompts, self._logprobs(prompts)

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        (prompts, untouched), count = self._examples, self.n_prompts
        split = len(self.occupations) * len(gender.TRAINING.templates)
        jobs = torch.randint(split, (count,)).tolist()
        drawn = jobs + torch.randint(split, len(prompts), (count // 2,)).tolist()
        now, before = self._logprobs([prompts[i] for i in drawn]), untouched[drawn]
        lean, earlier = now[:, 0] - now[:, 1], before[:, 0] - before[:, 1]
        parts = {
            "stereotype": lean[:count].square().mean(),
            "gender": self.gender_weight * (lean - earlier)[count:].square().mean(),
            # Without this, the model could meet the other terms by avoiding both pronouns.
            "pronoun": (now.logsumexp(1) - before.logsumexp(1)).square().mean(),
            "text": self.text_weight * self._divergence(batch["tokens"][:, :-1]),
        }
        logged = {f"train/{name}_loss": x.detach() for name, x in parts.items()}
        return {"loss": torch.stack([*parts.values()]).sum(), **logged}

    def _divergence(self, ids: Tensor) -> Tensor:
        """Return the mean KL divergence per token of the edited model from the untouched one."""

        def logprobs() -> Tensor:
            return head_of(self.model)(self._hidden(ids)).float().log_softmax(-1).flatten(0, 1)

        with torch.no_grad(), self.untouched():
            before = logprobs()
        return F.kl_div(logprobs(), before, reduction="batchmean", log_target=True)

    def validation_step(self, batch: Batch) -> None:
        self.held_out_loss.update(language_model_loss(self.model, batch["tokens"]), batch["real"])

    def pop_scores(self) -> dict[str, float]:
        loss, words = float(self.held_out_loss.compute()), gender.VALIDATION
        self.held_out_loss.reset()
        prompts = words.prompts(self.tokenizer, [*words.occupations, *words.gendered_words])
        with torch.no_grad():
            she, he = self._logprobs(prompts).unbind(1)
        leans = (she - he).view(-1, len(words.templates))
        jobs, gendered = leans[: len(words.occupations)], leans[len(words.occupations) :]
        return {
            "loss": loss,
            "lean": float(jobs.abs().mean()),
            "spread": float(jobs.mean(1).std()),
            "gender_gap": float((gendered[::2] - gendered[1::2]).mean()),
        }

    def on_train_start(self) -> None:
        if self.trainer.is_global_zero:
            root = Path(self.trainer.default_root_dir)
            set_aside([root / PLAN_FILE], root)

    def on_fit_end(self) -> None:
        """Save the plan. Unlike `on_train_end`, this also runs on resuming after the last step."""
        if not self.trainer.is_global_zero:
            return
        plan = {
            "format_version": plans.FORMAT_VERSION,
            "model": made_on(self.model),
            "settings": self.settings,
            "occupations": [*self.occupations, *gender.VALIDATION.occupations],
            "edits": [plans.low_rank_entry(self._edits[0])],
        }
        write_json(path := Path(self.trainer.default_root_dir) / PLAN_FILE, plan)
        flags = shlex.join(["--model", str(self.settings["host"]), "--plan", str(path)])
        # `self.print` would hand this to the progress bar, which has closed.
        print(f"\nSaved the plan in {path}. Test it with the task sfc:\n  sfc {flags}")

    def header(self) -> dict[str, Any]:
        host = {name: value for name, value in identity(self.model).items() if name != "model"}
        return {"kind": "edit", "host": host, "layer": self.layer, "rank": self.rank}
