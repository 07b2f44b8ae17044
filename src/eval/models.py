"""The flags that choose, convert and load a model. Every task shares them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from eval.bias.identity import hashed_settings
from eval.bias.surgery import Plan
from eval.journal import digest_of
from eval.results import describe
from eval.tasks.longcontext import baselines
from tam.config import TorusConfig
from tam.errors import TamError
from tam.hosts import precision
from tam.hosts.loading import Source
from tam.hosts.precision import DType, Quantize
from tam.hosts.replace import Conversions
from tam.hosts.scratch import ToroidalLMConfig


@dataclass(kw_only=True)
class ModelOptions:
    """The model.

    Args:
        model: A hub id, a model folder or a checkpoint file. Several are evaluated in turn.
        fine_tuned: Further models, marked as fine-tuned in the results. Checkpoints and converted
            models are marked so anyway.
        layers: Convert these layers on the fly: indices, or all.
        torus: Settings of the layers converted on the fly.
        extend: Let a rotary model read so many tokens, with no training.
        self_extend: Apply the Self-Extend baseline instead: GROUP,WINDOW such as 4,512.
        sliding_window: Baseline: see only so many recent tokens, and the first 64.
        yarn: Baseline: scale the rotary positions by YaRN, with this factor.
        dynamic_ntk: Baseline: scale them by dynamic NTK, with this factor.
        surgery: Gate the features of this plan, which sfc wrote.
        device: auto, cpu, cuda, cuda:N or mps.
        dtype: auto is bfloat16 on a GPU that has it, else float32. Trained layers stay float32.
        quantize: Quantise all but the converted layers' attention and the head, by bitsandbytes.
        revision: A hub model's branch, tag or commit.
        host: Where a checkpoint's pretrained model is now, if it has moved.
        trust_remote_code: Let a model run its own code.
    """

    model: list[str] = field(default_factory=list)
    fine_tuned: list[str] = field(default_factory=list)
    layers: list[int] | Literal["all"] | None = None
    torus: TorusConfig = field(default_factory=TorusConfig)
    extend: int | None = None
    self_extend: list[int] | None = None
    sliding_window: int | None = None
    yarn: float | None = None
    dynamic_ntk: float | None = None
    surgery: str | None = None
    device: str = "auto"
    dtype: DType = "auto"
    quantize: Quantize | None = None
    revision: str | None = None
    host: str | None = None
    trust_remote_code: bool = False

    overrides_backend = False  # set by the command line, where the default can be asked for too

    def __post_init__(self) -> None:
        if self.layers is None and replace(self.torus, backend="sdpa") != TorusConfig():
            raise TamError("--torus settings need --layers, such as --layers 0 or --layers all.")
        if len(methods := self.given("extend", *baselines.FLAGS)) > 1:
            raise TamError(f"--{' and --'.join(methods)} are rival methods. Give one of them.")

    def given(self, *flags: str) -> dict[str, Any]:
        return {flag: value for flag in flags if (value := getattr(self, flag)) is not None}

    def names(self) -> list[str]:
        if not self.model and not self.fine_tuned:
            raise TamError("--model is missing. Give a hub id, a model folder or a checkpoint.")
        return list(dict.fromkeys([*self.model, *self.fine_tuned]))

    def single(self) -> str:
        if len(self.names()) > 1:
            raise TamError(f"This command takes one --model, not {len(self.names())}.")
        return self.names()[0]

    def open(self, name: str, planned: Conversions | None = None) -> Source:
        """Check all that can be checked before the weights are loaded.

        `planned` gives the converted layers one by one, in place of `layers` and `torus`.
        """
        device = precision.pick_device(self.device)
        precision.pick_dtype(self.dtype, device)
        precision.check_quantize(self.quantize, device)
        source = Source.open(
            name, revision=self.revision, host=self.host, trust_remote_code=self.trust_remote_code
        )
        if planned is not None:
            source.conversions = dict(planned)
        elif self.layers is not None:
            source.add_layers(self.layers, self.torus)
        if self.extend is not None:
            source.extend(self.extend, "--extend")
        if self.overrides_backend and (self.layers is None or self.extend is not None):
            source.use_backend(self.torus.backend)
        self._baseline = None
        for flag, value in self.given(*baselines.FLAGS).items():
            if source.conversions:
                raise TamError(f"--{flag} is a baseline, for a model with no converted layer.")
            self._baseline = baselines.baseline(flag, value, source.config)
        self._plan = None if self.surgery is None else Plan(self.surgery, source.config)
        return source

    @contextmanager
    def loaded(self, name: str, source: Source) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The model, and its entry for the result file."""
        model = source.load(self.device, self.dtype, self.quantize)
        more: dict[str, Any] = {"quantize": self.quantize}
        more |= self.given("extend", *baselines.FLAGS)
        if source.trained and not isinstance(source.config, ToroidalLMConfig):
            more["host"] = source.name
        tuned = bool(source.trained) or name in self.fine_tuned
        description = describe(model, name, tuned=tuned, **more)
        if self._baseline is not None:  # now, so that its layers are not described as ours
            self._baseline.apply(model)
        with ExitStack() as changes:
            if self._plan is not None:
                description["surgery"] = {
                    "plan": self.surgery,
                    "digest": digest_of(self._plan.content),
                }
                changes.enter_context(self._plan.applied(model))
            yield model, description

    def folder_name(self, name: str) -> str:
        """A name that tells this model from the same one loaded in another way."""
        path = Path(name)
        parts = [*path.parent.parts[-1:], path.stem] if path.is_file() else [path.name]
        if self.layers is not None:
            settings = hashed_settings(self.torus) | {"backend": self.torus.backend}
            parts.append("torus-" + digest_of([self.layers, settings])[:6])
        for flag, value in self.given("extend", *baselines.FLAGS).items():
            numbers = value if isinstance(value, list) else [value]
            parts += [flag.replace("_", "-"), *(str(n).removesuffix(".0") for n in numbers)]
        parts += filter(None, [self.revision, self.dtype.removeprefix("auto"), self.quantize])
        parts += ["surgery"] if self.surgery else []
        return re.sub(r"[^\w.-]+", "_", "-".join(parts)).strip(".") or "model"
