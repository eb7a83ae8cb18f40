"""The output head in float32, for the few rows that matter. In bfloat16, logits near 20 move in steps of 0.125."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from vpreid_tasks.engine.linear import is_plain_linear
from vpreid_tasks.errors import VPReIDError

_TOP_LOGIT_COUNT = 8


def compute_row_logits(head: nn.Linear, states: Tensor, rows: Tensor) -> Tensor:
    """`rows` holds token IDs for each state, or one list for all. It avoids matmul, which may round to TF32."""
    logits = (states.float()[..., None, :] * head.weight[rows].float()).sum(-1)
    return logits if head.bias is None else logits + head.bias[rows].float()


def recompute_top_logits(head: nn.Linear, states: Tensor, logits: Tensor, label_ids: Sequence[int]) -> Tensor:
    """Return `logits` with those of the most probable tokens and of `label_ids` recomputed in float32."""
    rows = logits.topk(_TOP_LOGIT_COUNT).indices
    rows = torch.cat([rows, rows.new_tensor(label_ids).expand(*rows.shape[:-1], -1)], -1)
    with align_module_device(head):  # With device_map=auto, the weight can be offloaded.
        device = head.weight.device
        recomputed = compute_row_logits(head, states.to(device), rows.to(device))
    return logits.float().scatter(-1, rows, recomputed.to(logits.device))


def check_finite(logits: Tensor) -> Tensor:
    """Return `logits`, or raise if argmax would turn an overflow into a token."""
    if not logits.amax(-1).isfinite().all():
        raise VPReIDError("The model's logits are not finite. If it overflowed, pass dtype=bfloat16 or dtype=float32.")
    return logits


@contextmanager
def use_float32_head(model: Any, label_ids: Sequence[int], last_indices: Tensor | None) -> Iterator[None]:
    """Make `model` return logits only at `last_indices` (None for the last position), the relevant ones in float32.

    It uses hooks, so that whatever the model does after its head, such as soft-capping, still applies.
    """
    head = model.get_output_embeddings()

    def select_last_states(_: Any, inputs: tuple[Tensor]) -> Tensor:
        (states,) = inputs
        if last_indices is None:
            return states[:, -1:]
        return states.take_along_dim(last_indices.to(states.device)[:, None, None], 1)

    def recompute_logits(linear: nn.Linear, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return recompute_top_logits(linear, inputs[0], logits, label_ids)

    with ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(select_last_states))
        # An unmerged adapter wraps the head. A quantised head has no float rows to recompute.
        for module in head.modules():
            if is_plain_linear(module) and module.weight.shape[0] == head.weight.shape[0]:
                hooks.enter_context(module.register_forward_hook(recompute_logits))
        yield
