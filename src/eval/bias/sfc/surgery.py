"""Choosing SAE features by their mass on some heads, and turning chosen features into edits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.bias.hooks import Hooks, matrix_of
from tam.hosts.edits import Edit, GatedFeatures
from tam.hosts.sae import SAE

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


def gates(saes: Mapping[int, SAE], features: Features) -> list[Edit]:
    """Return the edits that gate these features."""
    return [GatedFeatures(layer, saes[layer], ids) for layer, ids in features.items() if ids]
