"""A model as a graph of edges through the residual stream, and running it with edges patched.

Sources are the embedding, each head and each MLP, in the order in which they run. Destinations are
each head's q input, each KV head's k and v inputs, each MLP's input and the final residual. A
destination reads a prefix of the sources, so edges are a (destinations, sources) matrix.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from eval.bias.hooks import Hooks, matrix_of
from eval.scoring.prefix import Prefix
from tam.hosts.architectures import architecture_of, heads_of
from tam.hosts.caches import CACHE


class Port(NamedTuple):
    """Destinations that read the residual stream at the same point."""

    rows: slice
    sources: int  # how many sources it reads, from the first


# A tap takes a port, its inputs (B, N, destinations, width) and the outputs of all sources so far
# (sources, B, N, width). It returns the inputs to use.
Tap = Callable[[Port, Tensor, Tensor], Tensor]


class Graph:
    def __init__(self, config: PreTrainedConfig) -> None:
        architecture = architecture_of(config, "eap, which patches edges inside a model,")
        parallel = architecture.parallel(config)
        heads, self.layers = heads_of(config), config.num_hidden_layers
        self.shape = {"layers": self.layers, "heads": heads.query, "kv_heads": heads.kv}
        self.sources, self.source_layers = ["embed"], [-1]
        self.destinations: list[str] = []
        self.ports: dict[tuple[int, str], Port] = {}
        for layer in range(self.layers):
            before = len(self.sources)
            roles = (("q", heads.query), ("k", heads.kv), ("v", heads.kv))
            inputs = [f"a{layer}.{role}{head}" for role, count in roles for head in range(count)]
            self._port(layer, "attention", inputs, before)
            self._port(layer, "mlp", [f"m{layer}"], before if parallel else before + heads.query)
            self.sources += [*(f"a{layer}.h{h}" for h in range(heads.query)), f"m{layer}"]
            self.source_layers += [layer] * (heads.query + 1)
        self._port(self.layers, "final", ["logits"], len(self.sources))

    def _port(self, layer: int, role: str, names: list[str], sources: int) -> None:
        start = len(self.destinations)
        self.ports[layer, role] = Port(slice(start, start + len(names)), sources)
        self.destinations += names

    @cached_property
    def edges(self) -> Tensor:
        """A boolean mask (destinations, sources) of the edges that exist."""
        exists = torch.zeros(len(self.destinations), len(self.sources), dtype=torch.bool)
        for port in self.ports.values():
            exists[port.rows, : port.sources] = True
        return exists


class Run:
    """One forward pass of `ids` after `prefix`, which records every source's output.

    With a `tap`, each destination is fed its own input. A run with a given `embedding` is only for
    gradients, and records nothing.
    """

    hidden: Tensor  # (B, N, width), after the final norm
    outputs: Tensor  # (sources, B, N, width), in float32, without gradients

    def __init__(
        self,
        model: PreTrainedModel,
        graph: Graph,
        prefix: Prefix,
        ids: Tensor,
        tap: Tap | None = None,
        embedding: Tensor | None = None,
    ) -> None:
        self.graph, self.tap = graph, tap
        recorded = len(graph.sources) if embedding is None else 1
        self.outputs = torch.zeros(
            recorded, *ids.shape, model.config.hidden_size, device=ids.device
        )
        self.residual: dict[str, Tensor] = {}
        with Hooks(model) as self.hooks:
            self.hooks.before(self.hooks.blocks[0], partial(self._embedding, embedding))
            for layer in range(graph.layers):
                if embedding is None:
                    self._record(layer)
                if tap is not None:
                    self._feed(layer)
            if tap is not None:
                final_norm = getattr(model.base_model, self.hooks.names.final_norm)
                self.hooks.before(
                    final_norm, lambda x: self._inputs(graph.layers, "final", x)[:, :, 0]
                )
            self.hidden = model.base_model(input_ids=ids, **{CACHE: prefix}).last_hidden_state

    def _embedding(self, replacement: Tensor | None, x: Tensor) -> Tensor:
        x = x if replacement is None else replacement.to(x.dtype)
        self.outputs[0] = x.detach()
        return x

    # Sources

    def _record(self, layer: int) -> None:
        hooks, count = self.hooks, self.hooks.heads.query
        first = self.graph.ports[layer, "attention"].sources
        heads = self.outputs[first : first + count]
        config, norm = hooks.model.config, hooks.norm(layer, "attention_output")
        scale = hooks.names.residual_scale(config)

        def project(x: Tensor) -> None:
            matrix = matrix_of(hooks.output_projection(layer)).float().unflatten(0, (count, -1))
            heads.copy_(torch.einsum("bnhe,hew->hbnw", x.detach().float() * scale, matrix))

        def share_norm(norm: nn.Module, total: Tensor) -> None:
            """Give each head its share of the norm: gain times its output, over the sum's RMS."""
            total, epsilon = total.detach().float(), config.rms_norm_eps
            gain = norm.forward(torch.ones_like(total[0, 0])).detach() * (1 + epsilon) ** 0.5
            heads.add_((total - heads.sum(0)) / count)  # the projection's bias, if it has one
            heads.mul_(gain * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt())

        def keep_mlp(x: Tensor) -> None:
            self.outputs[first + count] = x.detach() * scale

        hooks.head_outputs(layer, project)
        if norm is not None:
            hooks.before(norm, partial(share_norm, norm))
        hooks.mlp_output(layer, keep_mlp)

    # Destinations

    def _inputs(self, layer: int, role: str, residual: Tensor) -> Tensor:
        assert self.tap is not None
        port = self.graph.ports[layer, role]
        copies = residual[:, :, None].expand(-1, -1, port.rows.stop - port.rows.start, -1)
        return self.tap(port, copies, self.outputs[: port.sources]).to(residual.dtype)

    def _normed_inputs(self, layer: int, role: str) -> Tensor:
        inputs, norm = self._inputs(layer, role, self.residual[role]), self.hooks.norm(layer, role)
        return inputs if norm is None else norm.forward(inputs)  # not through the hooks again

    def _feed(self, layer: int) -> None:
        hooks, attention = self.hooks, self.hooks.part(layer, "attention")
        for role in ("attention", "mlp"):
            hooks.sublayer_input(layer, role, partial(self.residual.__setitem__, role))
        hooks.before(hooks.part(layer, "mlp"), lambda _: self._normed_inputs(layer, "mlp")[:, :, 0])

        def prepare(_: Tensor) -> None:
            self.by_head = self._normed_inputs(layer, "attention")

        hooks.before(attention, prepare)
        for name, rows in zip(hooks.names.qkv, self._projection_rows(), strict=True):
            projection = getattr(attention, name)
            hooks.after(projection, partial(self._project_by_head, projection, rows))

    def _projection_rows(self) -> list[Tensor]:
        """Return, for each q, k or v projection, the destination that feeds each output head."""
        heads, order = self.hooks.heads, self.hooks.names.fused_order
        rows = torch.arange(heads.query + 2 * heads.kv)
        if order is None:
            return list(rows.split([heads.query, heads.kv, heads.kv]))
        return [rows if order == "role" else rows.view(3, -1).T.flatten()]

    def _project_by_head(self, projection: nn.Linear, rows: Tensor, output: Tensor) -> Tensor:
        """Recompute the projection's output, with each head reading its own input."""
        matrix = matrix_of(projection).to(output.dtype).unflatten(1, (len(rows), -1))
        inputs = self.by_head[:, :, rows].to(output.dtype)
        new = torch.einsum("bnhw,whe->bnhe", inputs, matrix).flatten(2)
        return new if projection.bias is None else new + projection.bias.detach().to(output.dtype)
