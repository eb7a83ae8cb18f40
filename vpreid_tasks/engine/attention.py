"""Attention over packed branches with PyTorch's kernels. Nothing is padded."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vpreid_tasks.engine.device import has_cpu_feature, to_device
from vpreid_tasks.engine.tree import Integers

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # Scaled queries, keys, values: tokens by heads by head_dim.

_SCORE_BLOCK_SIZE = 2**20  # Elements that stay in one core's cache.
_MAX_SCORE_COUNT = 2**22
_MAX_WEIGHT_SUM = 2.0**64  # Larger scores are too coarse in bfloat16, and go to the fused kernel.


class Branches(NamedTuple):
    """Causal sequences whose queries are consecutive. Each branch's queries are the last of its keys."""

    query_counts: Integers
    key_counts: Integers
    key_rows: Integers  # For each branch in turn, the rows of the key tensor that it attends to.


def build_attention(branches: Branches, like: Tensor) -> Attention:
    """Return a function that serves every layer. `like` gives the device and dtype."""
    return (VariableLengthAttention if has_flash_attention(like) else GroupedAttention)(branches, like)


def has_flash_attention(like: Tensor) -> bool:
    return like.is_cuda and check_flash_attention(like.device, like.dtype)


def run_flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cu_seqlens: Sequence[Tensor],
    max_seqlens: Sequence[int],
    scale: float,
    is_causal: bool,
) -> Tensor:
    """`cu_seqlens` and `max_seqlens` are the queries', then the keys'. A causal mask is aligned with the last key.

    This is the kernel behind torch's `varlen_attn`, whose arguments and choice of kernel change between releases.
    """
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(queries, keys, values, *cu_seqlens, *max_seqlens, 0.0, is_causal, False, scale=scale)[0]


class VariableLengthAttention:
    """One FlashAttention call for all branches, on a copy of each branch's keys and values."""

    def __init__(self, branches: Branches, like: Tensor) -> None:
        counts = [np.append(0, branches.query_counts), np.append(0, branches.key_counts)]
        self._cu_seqlens = [to_device(column.cumsum(dtype=np.int32), like.device) for column in counts]
        self._max_seqlens = [int(column.max()) for column in counts]
        self._key_rows = to_device(branches.key_rows, like.device)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = keys.index_select(0, self._key_rows), values.index_select(0, self._key_rows)
        return run_flash_attention(queries, keys, values, self._cu_seqlens, self._max_seqlens, 1.0, is_causal=True)


class GroupedAttention:
    """One dense call for each run of branches with equal lengths."""

    def __init__(self, branches: Branches, like: Tensor) -> None:
        self._groups = []
        key_rows, start = to_device(branches.key_rows, like.device), 0
        shapes = zip(branches.query_counts.tolist(), branches.key_counts.tolist(), strict=True)
        for (query_count, key_count), members in groupby(shapes):
            stop = start + len(list(members)) * key_count
            mask = like.new_full((query_count, key_count), -torch.inf).triu_(key_count - query_count + 1)
            self._groups.append((key_rows[start:stop].view(-1, key_count), mask))
            start = stop

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output, start = torch.empty_like(queries), 0
        for rows, mask in self._groups:
            span = slice(start, start + len(rows) * len(mask))
            tensors = queries[span], *(t.index_select(0, rows.flatten()) for t in (keys, values)), output[span]
            group_queries, group_keys, group_values, group_output = (
                tensor.unflatten(0, (len(rows), -1)).transpose(1, 2) for tensor in tensors
            )
            run_dense_attention(group_queries, group_keys, group_values, mask, 1.0, group_output)
            start = span.stop
        return output


def run_dense_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, output: Tensor
) -> None:
    """Tensors are batch by heads by tokens by head_dim, with any strides. `mask` is additive."""
    if not (_should_use_matmul(queries) and _run_matmul_attention(queries, keys, values, mask, scale, output)):
        is_grouped = queries.shape[1] != keys.shape[1]
        output.copy_(
            functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=is_grouped)
        )


def _run_matmul_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, output: Tensor
) -> bool:
    """Two matmuls around a softmax that does not subtract the maximum. Return False if scores are out of range."""
    _, head_count, query_count, head_dim = queries.shape
    # Heads that share keys are further rows of one matmul.
    row_count, key_count = head_count // keys.shape[1] * query_count, keys.shape[2]
    if row_count * key_count > _MAX_SCORE_COUNT:
        return False
    queries = torch.mul(queries, scale / math.log(2), out=queries.new_empty(queries.shape))
    queries = queries.view(-1, row_count, head_dim)
    keys, values = keys.reshape(-1, key_count, head_dim).transpose(1, 2), values.reshape(-1, key_count, head_dim)
    weighted, sums = torch.empty_like(queries), queries.new_empty((len(queries), row_count, 1))
    step = min(len(queries), max(torch.get_num_threads(), _SCORE_BLOCK_SIZE // (row_count * key_count)))
    buffer = queries.new_empty((step, row_count, key_count))
    blocks = (tensor.split(step) for tensor in (queries, keys, values, weighted, sums))
    for block_queries, block_keys, block_values, block_weighted, block_sums in zip(*blocks, strict=True):
        scores = torch.bmm(block_queries, block_keys, out=buffer[: len(block_queries)])
        if mask is not None:
            scores.view(-1, query_count, key_count).add_(mask)
        torch.sum(scores.exp2_(), -1, keepdim=True, out=block_sums)
        torch.bmm(scores, block_values, out=block_weighted)
    min_sum, max_sum = torch.aminmax(sums)
    if not 1 / _MAX_WEIGHT_SUM < float(min_sum) <= float(max_sum) < _MAX_WEIGHT_SUM:
        return False
    torch.div(weighted.view(output.shape), sums.view(-1, head_count, query_count, 1), out=output)
    return True


def _should_use_matmul(like: Tensor) -> bool:
    """torch's fused CPU kernel uses bfloat16 instructions only with AMX, whereas its matmul always does."""
    return like.is_cpu and like.dtype == torch.bfloat16 and _has_avx512_without_amx()


@cache
def _has_avx512_without_amx() -> bool:
    return has_cpu_feature("avx512_bf16") and not has_cpu_feature("amx_bf16")


@cache
def check_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether FlashAttention, which needs 16 bits and a recent GPU, runs and agrees with the dense kernel."""
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(8, count, 64, generator=generator).to(device, dtype) for count in (4, 2, 2))
    branches = Branches(np.array([3, 4, 1]), np.array([3, 7, 4]), np.array([*range(3), *range(7), 0, 1, 2, 7]))
    try:
        actual = VariableLengthAttention(branches, keys)(queries / 8, keys, values)
    except RuntimeError:
        return False
    return torch.allclose(actual, GroupedAttention(branches, keys)(queries / 8, keys, values), atol=0.05)
