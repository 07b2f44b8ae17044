"""Surgery plans: which SAE features to gate, and gating them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from eval.bias.hooks import Hooks, matrix_of
from eval.bias.identity import check_identity
from eval.bias.sfc.sae import SAE
from eval.bias.sfc.sae_files import load_sae
from tam.hosts.architectures import architecture_of
from tam.support.errors import TamError
from tam.support.files import check_format, field, read_json

FORMAT_VERSION = 1
PLAN_FILE = "sfc_surgery_plan.json"

Features = Mapping[int, Sequence[int]]  # by layer


def head_masses(model: PreTrainedModel, layer: int, sae: SAE) -> Tensor:
    """Return each head's share of each feature, as (features, heads).

    Shares are in proportion to the decoder vector's projection onto each head's output space.
    """
    hooks = Hooks(model)
    projection = matrix_of(hooks.output_projection(layer)).cpu().float()
    lengths = []
    for matrix in projection.unflatten(0, (hooks.heads.query, -1)):
        _, singular, basis = torch.linalg.svd(matrix, full_matrices=False)
        basis = basis[singular > singular[0] * 1e-5]  # a head may span less than its width
        lengths.append((sae.W_dec.cpu() @ basis.T).norm(dim=-1))
    stacked = torch.stack(lengths, dim=1)
    return stacked / stacked.sum(1, keepdim=True).clamp(min=1e-30)


def select(
    masses: Mapping[int, Tensor], topn: int, tau_min: float, budget: int
) -> dict[int, list[int]]:
    """Choose the features to gate in each layer, by their mass on the chosen heads."""
    candidates = []
    for layer, mass in masses.items():
        values, features = mass.topk(min(topn, len(mass)))
        pairs = zip(values.tolist(), features.tolist(), strict=True)
        candidates += [(value, layer, feature) for value, feature in pairs if value >= tau_min]
    kept = sorted(candidates, reverse=True)[:budget]
    return {layer: [feature for _, at, feature in kept if at == layer] for layer in masses}


@contextmanager
def gated(model: PreTrainedModel, saes: Mapping[int, SAE], features: Features) -> Iterator[None]:
    """Subtract the features' contributions. The reconstruction error stays in the model."""

    def gate(sae: SAE, chosen: Tensor, x: Tensor) -> Tensor:
        return x - sae.contribution(x.float(), chosen).to(x.dtype)

    with Hooks(model, "Surgery") as hooks:
        for layer, ids in features.items():
            if ids:
                chosen = torch.tensor(sorted(set(ids)), device=model.device)
                hooks.attention_output(layer, partial(gate, saes[layer].to(model.device), chosen))
        yield


class Plan:
    """A saved plan, with its SAEs loaded and checked against a model's config."""

    def __init__(self, path: str, config: PreTrainedConfig) -> None:
        architecture_of(config, "Surgery")
        self.path, self.content = path, read_json(path)
        if not isinstance(self.content, dict) or "sae" not in self.content:
            raise TamError(f"--surgery {path} is not a plan. Give the {PLAN_FILE} that sfc wrote.")
        check_format(path, self.content.get("format_version"), FORMAT_VERSION)
        self.saes: dict[int, SAE] = {}
        self.features: dict[int, list[int]] = {}
        for name, entry in field(self.content, "layers", dict, path).items():
            if not name.isdecimal() or int(name) >= config.num_hidden_layers:
                raise TamError(f"{path} was made for another model: this one has no layer {name}.")
            if features := field(entry, "features", list, f"{path}, layer {name}"):
                self._add(int(name), features, entry.get("sae_fingerprint"), config.hidden_size)

    def _add(self, layer: int, features: list[int], fingerprint: str | None, width: int) -> None:
        sae = load_sae(self.content["sae"], layer, width)
        if fingerprint not in (None, sae.fingerprint):
            raise TamError(
                f"Layer {layer}'s SAE in {self.content['sae']} has changed since {self.path} was "
                'made. Run sfc again, or point the plan\'s "sae" at the earlier one.'
            )
        if strays := [f for f in features if not isinstance(f, int) or not 0 <= f < len(sae.W_dec)]:
            raise TamError(f"{self.path}, layer {layer}: the SAE has no feature {strays[0]!r}.")
        self.saes[layer], self.features[layer] = sae, features

    def applied(self, model: PreTrainedModel) -> AbstractContextManager[None]:
        check_identity(self.content.get("model", {}), model, self.path)
        return gated(model, self.saes, self.features)
