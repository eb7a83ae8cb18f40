"""The matmul limit: a job's FLOPs with all shared work counted once, over the device's measured matmul peak."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from vpreid_tasks.engine.chat import ChatProcessor, ImageSource, Turn
from vpreid_tasks.engine.encoder import build_image_encoder
from vpreid_tasks.engine.linear import FusedLinear
from vpreid_tasks.engine.segments import SegmentTable, SegmentTokenizer
from vpreid_tasks.engine.tree import Node, build_prefix_tree

_CPU_MATMUL_SHAPES = [(1024, 1024, 1024), (1024, 1536, 768), (2048, 2048, 2048)]
_GPU_MATMUL_SHAPES = [(8192, 8192, 8192), (16384, 4096, 4096)]
_SECONDS_PER_SHAPE = 0.1
_CPU_ATTENTION_FLOPS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
}


def measure_matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of a few large matmuls, each at its median time."""
    rates = []
    for row_count, inner_count, column_count in _CPU_MATMUL_SHAPES if device.type == "cpu" else _GPU_MATMUL_SHAPES:
        x, weight = (torch.randn(count, inner_count, device=device).to(dtype) for count in (row_count, column_count))
        seconds = _measure_median_seconds(partial(FusedLinear(weight, None), x), device)
        rates.append(2 * row_count * inner_count * column_count / seconds)
    return max(rates)


def _measure_median_seconds(run: Callable[[], Any], device: torch.device) -> float:
    durations: list[float] = []
    while len(durations) < 5 or sum(durations) < _SECONDS_PER_SHAPE:
        start_time = time.perf_counter()
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return median(durations)


class FlopCounter:
    """Counts the matmuls with weights, and softmax attention's causal half.

    The last layer counts keys and values for all tokens and the rest for final tokens only. A mixture of experts counts
    its active experts. The recurrence of linear attention is not counted.
    """

    def __init__(self, model: Any, chat: ChatProcessor) -> None:
        self._tokenizer = SegmentTokenizer(model, chat)
        self._encoder = build_image_encoder(model, chat.family, self._tokenizer)
        self._image_costs: dict[tuple[int, int], tuple[int, int]] = {}
        config, layers = model.config.get_text_config(), model.get_decoder().layers
        active_count = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
        self._token_flops = [
            2 * sum(w.numel() if w.ndim == 2 else w[0].numel() * active_count * ("experts" in name) for name, w in p)
            for p in ([item for item in layer.named_parameters() if item[1].ndim > 1] for layer in layers)
        ]
        self._key_flops = [
            4 * layer.self_attn.o_proj.in_features if hasattr(layer, "self_attn") else 0 for layer in layers
        ]
        last_weights = layers[-1].named_parameters()
        self._last_kv_flops = 2 * sum(
            w.numel() for n, w in last_weights if n.endswith(("k_proj.weight", "v_proj.weight"))
        )

    def count_flops(self, prompts: Sequence[Turn]) -> int:
        table = SegmentTable(self._tokenizer, lambda _: 0)
        segments, images = table.split_prompts(prompts)
        total = 0
        for segment in {segment for row in images for segment in row}:
            segment.length, flops = self._measure_image(segment.image)  # type: ignore[arg-type]
            total += flops
        token_flops, key_flops = sum(self._token_flops[:-1]) + self._last_kv_flops, sum(self._key_flops[:-1])
        end_positions: dict[Node | None, int] = {None: 0}
        for node in build_prefix_tree(segments, range(len(prompts)), table.get_text_segment):
            length, prefix_length = sum(segment.length for segment in node.segments), end_positions[node.parent]
            end_positions[node] = prefix_length + length
            total += length * token_flops + (length * prefix_length + length * (length + 1) // 2) * key_flops
            if node.prompt_indices:
                total += self._token_flops[-1] - self._last_kv_flops + end_positions[node] * self._key_flops[-1]
        return total

    def _measure_image(self, image: ImageSource) -> tuple[int, int]:
        """Return the image's token count, and the FLOPs of encoding it."""
        if image.size not in self._image_costs:
            processed = self._encoder.preprocess_images([image])
            with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION_FLOPS) as counter:
                self._encoder.encode_images(processed)
            self._image_costs[image.size] = len(processed.token_ids[0]), counter.get_total_flops()
        return self._image_costs[image.size]
