"""The fused path: runs nodes as one packed sequence through `FusedDecoder`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vpreid_tasks.engine.attention import Branches
from vpreid_tasks.engine.decoder import FusedDecoder, PackedBatch
from vpreid_tasks.engine.device import to_device
from vpreid_tasks.engine.features import FeatureCache
from vpreid_tasks.engine.head import compute_row_logits, recompute_top_logits
from vpreid_tasks.engine.tree import Integers, Node

_NO_ROWS = np.zeros(0, np.int64)


class PackedExecutor:
    def __init__(self, model: Any) -> None:
        self.decoder = FusedDecoder(model.get_decoder())
        self.metadata = {"execution_path": "fused", "kernels": self.decoder.kernels.name}
        self._head, self._image_token_id = model.get_output_embeddings(), model.config.image_token_id
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache: Tensor | None = None
        self._key_rows: dict[Node | None, Integers] = {None: _NO_ROWS}  # The rows that a node's last token attends to.

    def run_nodes(
        self,
        nodes: Sequence[Node],
        retained_nodes: Collection[Node],
        features: FeatureCache,
        label_ids: Sequence[int],
        labels_only: bool,
    ) -> tuple[list[Node], Tensor]:
        ordered = sorted(nodes, key=lambda node: (node.length, node.prefix_length))
        inputs, key_rows = features.build_inputs(ordered), self._key_rows
        cached_count = 0 if self._cache is None else self._cache.shape[2]
        lengths = np.array([node.length for node in ordered])
        stops, new_rows = lengths.cumsum(), np.arange(cached_count, cached_count + len(inputs.token_ids))
        stop_by_node = dict(zip(ordered, stops.tolist(), strict=True))
        for node in nodes:  # Parents first.
            stop = stop_by_node[node]
            key_rows[node] = np.concatenate((key_rows[node.parent], new_rows[stop - node.length : stop]))
        rows = np.concatenate([key_rows[node] for node in ordered])
        key_counts = lengths + [node.prefix_length for node in ordered]
        is_leaf = np.array([bool(node.prompt_indices) for node in ordered])
        leaves = [node for node in ordered if node.prompt_indices]
        leaf_branches = Branches(np.ones(len(leaves), np.int64), key_counts[is_leaf], rows[is_leaf.repeat(key_counts)])
        retained_rows = np.unique(np.concatenate([_NO_ROWS, *(key_rows[node] for node in retained_nodes)]))

        like, kernels, shape = self._head.weight, self.decoder.kernels, self.decoder.shape
        batch = PackedBatch(
            token_ids=to_device(inputs.token_ids, like.device),
            position_ids=to_device(inputs.position_ids, like.device),
            image_rows=to_device(np.flatnonzero(inputs.token_ids == self._image_token_id), like.device),
            image_features=inputs.features,
            attention=kernels.build_attention(Branches(lengths, key_counts, rows), like, shape),
            output_rows=to_device(stops[is_leaf] - 1, like.device),
            output_attention=kernels.build_attention(leaf_branches, like, shape) if leaves else None,
            retained_rows=to_device(retained_rows, like.device),
        )
        states, self._cache = self.decoder.forward(batch, self._cache)
        self._key_rows = {None: _NO_ROWS, **{n: retained_rows.searchsorted(key_rows[n]) for n in retained_nodes}}
        if labels_only:
            return leaves, compute_row_logits(self._head, states, to_device(torch.tensor(label_ids), like.device))
        return leaves, recompute_top_logits(self._head, states, self._head(states.to(like.dtype)), label_ids)
