"""The plain path: the model's own forward pass on whole prompts. It is the reference and the last fallback."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from vpreid_tasks.engine.chat import ChatProcessor, Turn
from vpreid_tasks.engine.head import check_finite, use_float32_head
from vpreid_tasks.engine.labels import LabelValidator
from vpreid_tasks.engine.memory import AdaptiveBatchSize


class Generation(NamedTuple):
    text: str
    is_complete: bool  # False if it reached the token limit.


def get_stop_token_ids(model: Any, chat: ChatProcessor) -> set[int]:
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), chat.tokenizer.eos_token_id} - {None}


@torch.inference_mode()
def compute_next_logits(model: Any, inputs: Any, label_ids: Sequence[int]) -> Tensor:
    """Return each prompt's next-token logits. `inputs` is padded on the right, where no real token attends to it."""
    with use_float32_head(model, label_ids, inputs["attention_mask"].sum(1) - 1):
        return check_finite(model(**inputs, use_cache=False).logits[:, 0])


class ReferenceRunner:
    def __init__(self, model: Any, chat: ChatProcessor) -> None:
        self._model, self._chat = model, chat
        self._batch_size = AdaptiveBatchSize(4 if model.device.type == "cpu" else 32)

    def compute_margins(self, prompts: Sequence[Turn], validator: LabelValidator) -> Iterator[dict[int, float]]:
        def compute_batch(batch: Sequence[Turn]) -> list[float]:
            logits = compute_next_logits(self._model, self._build_inputs(batch, "right"), validator.label_ids)
            validator.check_logits(logits)
            yes_id, no_id = validator.label_ids
            return (logits[:, yes_id] - logits[:, no_id]).tolist()

        return self._run_batches(prompts, compute_batch)

    def generate_replies(self, prompts: Sequence[Turn], max_new_tokens: int) -> Iterator[dict[int, Generation]]:
        return self._run_batches(prompts, lambda batch: self._generate_batch(batch, max_new_tokens))

    def _run_batches[Result](
        self, prompts: Sequence[Turn], run_batch: Callable[[Sequence[Turn]], list[Result]]
    ) -> Iterator[dict[int, Result]]:
        def run_pending(pending: Sequence[Turn]) -> Iterator[dict[int, Result]]:
            for start in range(0, len(pending), self._batch_size.size):
                yield dict(enumerate(run_batch(pending[start : start + self._batch_size.size]), start))

        return self._batch_size.run_with_retry(prompts, run_pending)

    @torch.inference_mode()
    def _generate_batch(self, prompts: Sequence[Turn], max_new_tokens: int) -> list[Generation]:
        inputs, stop_ids = self._build_inputs(prompts, "left"), get_stop_token_ids(self._model, self._chat)
        greedy = GenerationConfig(
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=sorted(stop_ids),
            pad_token_id=min(stop_ids),
        )
        head = self._model.get_output_embeddings()
        with (
            use_float32_head(self._model, (), None),
            head.register_forward_hook(lambda _, __, logits: check_finite(logits)),
        ):
            rows = self._model.generate(**inputs, generation_config=greedy)[:, inputs["input_ids"].shape[1] :].tolist()
        lengths = [next((index for index, token in enumerate(row) if token in stop_ids), len(row)) for row in rows]
        return [
            Generation(self._chat.tokenizer.decode(row[:length]), length < max_new_tokens)
            for row, length in zip(rows, lengths, strict=True)
        ]

    def _build_inputs(self, prompts: Sequence[Turn], padding_side: str) -> Any:
        return self._chat.build_inputs(prompts, padding_side).to(self._model.device, dtype=self._model.dtype)
