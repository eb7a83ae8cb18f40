"""Isolates the host's share of a job: loading, preprocessing, scheduling and the store."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from vpreid_tasks.engine.chat import ImageSource
from vpreid_tasks.engine.decoder import PackedBatch
from vpreid_tasks.engine.engine import GPU_PACK_TOKENS
from vpreid_tasks.engine.segments import ProcessedImages

_PREPROCESSING_BATCH_SIZE = 4


@contextmanager
def remove_arithmetic(engine: Any, hidden_size: int, device: torch.device) -> Iterator[None]:
    """Make a validated fused `engine` skip its encoder and decoder, and use a GPU's pack size."""

    def encode_images(processed: ProcessedImages) -> list[Tensor]:
        return [torch.empty(len(token_ids), 1, 0) for token_ids in processed.token_ids]

    def run_decoder(batch: PackedBatch, _: Any) -> tuple[Tensor, Tensor]:
        states = torch.zeros(len(batch.output_rows), hidden_size, device=device)
        return states, torch.empty(0, 0, len(batch.retained_rows))

    with (
        patch.object(engine.encoder, "encode_images", encode_images),
        patch.object(engine.executor.decoder, "forward", run_decoder),
        patch.object(engine.pack_size, "size", GPU_PACK_TOKENS),
    ):
        yield


def measure_preprocessing(engine: Any, images: Sequence[ImageSource]) -> float:
    """Return the seconds from one image's file to its normalised pixels on the device."""
    start_time = time.perf_counter()
    for start in range(0, len(images), _PREPROCESSING_BATCH_SIZE):
        engine.encoder.move_inputs(engine.encoder.preprocess_images(images[start : start + _PREPROCESSING_BATCH_SIZE]))
    return (time.perf_counter() - start_time) / len(images)
