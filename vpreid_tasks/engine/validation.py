"""Compares a shared-work path with a plain forward pass of the same prompt.

Token IDs and position IDs must be equal. Image features and logits must agree within a multiple of the rounding noise,
which is measured on this model and prompt. Logits alone cannot show a wrong image in 16 bits: that can move them less
than three times the noise, whereas it moves the features by tens of times.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpreid_tasks.engine.chat import ChatProcessor, Turn
from vpreid_tasks.engine.features import DecoderInputs
from vpreid_tasks.engine.reference import compute_next_logits

NOISE_MULTIPLE = 3
_MAX_NOISE_SAMPLES = 4  # A mixture of experts has heavy-tailed noise, since rounding can change its routing.
_MIN_TOLERANCE = 1e-3  # cuDNN's float32 convolutions round to TF32.


class PathMismatchError(Exception):
    """A shared-work path does not reproduce this model's plain forward pass."""


class _Observation(NamedTuple):
    features: Tensor  # The image tokens' embeddings as the decoder receives them.
    logits: Tensor

    def compute_gaps(self, expected: "_Observation") -> np.ndarray:
        """Return the RMS difference of features and of logits, each relative to the expected standard deviation."""
        return np.array(
            [
                float((actual.to(reference) - reference).square().mean().sqrt() / reference.std())
                if reference.numel()
                else 0.0
                for actual, reference in zip(self, expected, strict=True)
            ]
        )


def validate_prompt(
    model: Any,
    chat: ChatProcessor,
    prompt: Turn,
    trace: Sequence[DecoderInputs],
    logits: Tensor,
    label_ids: Sequence[int],
) -> float:
    """Return the gap between `logits` and the plain pass's, given the inputs of the prompt's nodes in `trace`.

    Raises:
        PathMismatchError: If the inputs or the logits differ by more than rounding explains.
    """
    inputs = chat.build_inputs([prompt])
    token_ids = np.concatenate([part.token_ids for part in trace])
    if not np.array_equal(token_ids, inputs["input_ids"][0]):
        raise PathMismatchError("the tokens assembled from single images differ from the processor's")
    position_ids = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
    if not np.array_equal(np.hstack([part.position_ids for part in trace]), position_ids.reshape(-1, len(token_ids))):
        raise PathMismatchError("its position IDs differ from the model's")

    inputs = inputs.to(model.device, dtype=model.dtype)
    expected = _observe_plain_pass(model, inputs, label_ids, noise_seed=None)
    features = [part.features[:, 0] for part in trace if part.features is not None]
    gaps = _Observation(torch.cat(features) if features else expected.features[:0], logits).compute_gaps(expected)
    tolerances = np.full(2, max(_MIN_TOLERANCE, torch.finfo(model.dtype).eps))
    for noise_seed in range(_MAX_NOISE_SAMPLES):
        if (gaps <= tolerances).all():
            break
        noise = _observe_plain_pass(model, inputs, label_ids, noise_seed).compute_gaps(expected)
        tolerances = np.maximum(tolerances, NOISE_MULTIPLE * noise)
    for name, gap, tolerance in zip(("image features", "logits"), gaps, tolerances, strict=True):
        if not gap <= tolerance:
            raise PathMismatchError(
                f"its {name} differ from a plain forward pass by {gap:.2%}, and rounding explains {tolerance:.2%}"
            )
    return float(gaps[1])


def _observe_plain_pass(model: Any, inputs: Any, label_ids: Sequence[int], noise_seed: int | None) -> _Observation:
    """With a `noise_seed`, pixels and embeddings move by one rounding step, which makes all later rounding differ."""
    embeddings: list[Tensor] = []
    generator = torch.Generator().manual_seed(noise_seed or 0)

    def perturb_values(values: Any) -> Any:
        if noise_seed is None or not (isinstance(values, Tensor) and values.is_floating_point()):
            return values
        steps = torch.rand(values.shape, generator=generator).sub_(0.5).to(values.device)
        return (values.float() * (1 + steps * torch.finfo(values.dtype).eps)).to(values.dtype)

    def capture_embeddings(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings.append(kwargs["inputs_embeds"][0].float().clone())
        return args, {**kwargs, "inputs_embeds": perturb_values(kwargs["inputs_embeds"])}

    with model.get_decoder().register_forward_pre_hook(capture_embeddings, with_kwargs=True):
        logits = compute_next_logits(model, {name: perturb_values(value) for name, value in inputs.items()}, label_ids)
    is_image = (inputs["input_ids"][0] == model.config.image_token_id).to(embeddings[0].device)
    return _Observation(embeddings[0][is_image], logits[0].float())
