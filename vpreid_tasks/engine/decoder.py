"""The fused decoder: our own forward pass over one packed batch, on the loaded model's weights.

Every adapter's decoder has the same block: RMS norm, rotary grouped-query attention and a gated SiLU MLP.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vpreid_tasks.engine.attention import Attention
from vpreid_tasks.engine.families import Family
from vpreid_tasks.engine.kernels import DecoderShape, TorchKernels, select_kernels
from vpreid_tasks.engine.linear import build_linear


def supports_fused_decoder(family: Family) -> bool:
    text_config = family.config.get_text_config()
    return (
        text_config.model_type in family.decoder_types
        and text_config.hidden_act == "silu"
        and not getattr(text_config, "use_sliding_window", False)
        and text_config.rope_parameters["rope_type"] != "longrope"
        and not getattr(family.config, "quantization_config", None)
    )


class PackedBatch(NamedTuple):
    token_ids: Tensor
    position_ids: Tensor
    image_rows: Tensor  # The tokens that `image_features` belong to.
    image_features: Tensor | None
    attention: Attention  # Key rows are numbered with the cached ones first.
    output_rows: Tensor  # The tokens whose final states are needed.
    output_attention: Attention | None  # None if `output_rows` is empty.
    retained_rows: Tensor  # The key rows that later batches need.


class _Layer:
    def __init__(self, layer: Any, kernels: TorchKernels) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.input_norm = layer.input_layernorm.weight.detach()
        self.mlp_norm = layer.post_attention_layernorm.weight.detach()
        self.query_norm = attention.q_norm.weight.detach() if hasattr(attention, "q_norm") else None
        self.key_norm = attention.k_norm.weight.detach() if hasattr(attention, "k_norm") else None
        self.query, self.key, self.value, self.output = (
            build_linear(getattr(attention, f"{name}_proj")) for name in "qkvo"
        )
        self.gate = build_linear(mlp.gate_proj, kernels.gate_activation)
        self.up, self.down = build_linear(mlp.up_proj), build_linear(mlp.down_proj)


class FusedDecoder:
    def __init__(self, language_model: Any) -> None:
        config, attention = language_model.config, language_model.layers[0].self_attn
        self._model, self._epsilon = language_model, config.rms_norm_eps
        self.shape = DecoderShape(
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            attention.head_dim,
            has_head_norm=hasattr(attention, "q_norm"),
        )
        self.kernels = select_kernels(self.shape, language_model.norm.weight)
        self._layers = [_Layer(layer, self.kernels) for layer in language_model.layers]

    def forward(self, batch: PackedBatch, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs' normalised final states in float32, and the cache of `batch.retained_rows`.

        A cache is layers by (keys, values) by rows by heads by head_dim.
        """
        kernels, epsilon, shape = self.kernels, self._epsilon, self.shape
        hidden = self._model.get_input_embeddings()(batch.token_ids)
        deepstack_features: list[Tensor] = []
        if batch.image_features is not None:
            embeddings, *deepstack_features = batch.image_features.to(hidden.dtype).unbind(1)
            hidden.index_copy_(0, batch.image_rows, embeddings)
        key_tables, query_tables = self._build_rotary_tables(batch.position_ids, hidden)
        cached_count, attention = 0 if cache is None else cache.shape[2], batch.attention
        keys_values = hidden.new_empty(2, cached_count + len(hidden), shape.kv_head_count, shape.head_dim)
        keys, values = keys_values
        new_keys, new_values = keys[cached_count:], values[cached_count:]
        new_cache = hidden.new_empty(len(self._layers), 2, len(batch.retained_rows), *keys.shape[1:])

        for index, layer in enumerate(self._layers):
            is_last = index == len(self._layers) - 1
            normed = kernels.apply_rms_norm(hidden, layer.input_norm, epsilon)
            layer.key.write_output(normed, new_keys.flatten(1))
            layer.value.write_output(normed, new_values.flatten(1))
            kernels.apply_rotary(new_keys, layer.key_norm, epsilon, *key_tables)
            if cache is not None:
                keys_values[:, :cached_count] = cache[index]
            torch.index_select(keys_values, 1, batch.retained_rows, out=new_cache[index])
            if is_last:  # The other tokens were needed only as keys and values.
                hidden, normed, *query_tables = (t[batch.output_rows] for t in (hidden, normed, *query_tables))
                if batch.output_attention is None:
                    break
                attention = batch.output_attention
            queries = layer.query.forward(normed).unflatten(1, (-1, shape.head_dim))
            kernels.apply_rotary(queries, layer.query_norm, epsilon, *query_tables)
            layer.output.add_output(attention(queries, keys, values).flatten(1), hidden)
            normed = kernels.apply_rms_norm(hidden, layer.mlp_norm, epsilon)
            layer.down.add_output(kernels.apply_gate(layer.gate.forward(normed), layer.up.forward(normed)), hidden)
            if index < len(deepstack_features) and not is_last:
                hidden.index_add_(0, batch.image_rows, deepstack_features[index])
        return TorchKernels().apply_rms_norm(hidden.float(), self._model.norm.weight.float(), epsilon), new_cache

    def _build_rotary_tables(self, position_ids: Tensor, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return cosines and signed sines for the keys, then for the queries with attention's scale folded in."""
        # M-RoPE's three rows (time, height, width) can follow a row of text positions.
        position_ids = position_ids if len(position_ids) == 1 else position_ids[-3:, None]
        cos, sin = (table[0] for table in self._model.rotary_emb(like[:1].float(), position_ids))
        first_half, second_half = sin.chunk(2, -1)
        tables = [cos.contiguous(), torch.cat([-first_half, second_half], -1)]
        scale = self.shape.head_dim**-0.5
        return [table.to(like.dtype) for table in tables], [(table * scale).to(like.dtype) for table in tables]
