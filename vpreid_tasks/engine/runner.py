"""Runs a model on the fastest path that reproduces its plain forward pass: fused, general or plain."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from vpreid_tasks.engine.chat import ChatProcessor, Turn
from vpreid_tasks.engine.decoder import supports_fused_decoder
from vpreid_tasks.engine.engine import Engine
from vpreid_tasks.engine.labels import LabelValidator
from vpreid_tasks.engine.linear import is_plain_linear
from vpreid_tasks.engine.optimize import is_dispatched
from vpreid_tasks.engine.reference import Generation, ReferenceRunner
from vpreid_tasks.engine.validation import PathMismatchError
from vpreid_tasks.errors import VPReIDError

logger = logging.getLogger(__name__)


class ModelRunner:
    """Writes `execution_path` to `metadata`, and `fallback_reason` if a faster path was rejected."""

    def __init__(
        self,
        model: Any,
        chat: ChatProcessor,
        metadata: dict[str, Any],
        use_engine: bool,
        pack_tokens: int | None,
        feature_bytes: int,
    ) -> None:
        self._model, self._chat, self._metadata = model, chat, metadata
        self._pack_tokens, self._feature_bytes = pack_tokens, feature_bytes
        has_plain_head = is_plain_linear(model.get_output_embeddings())
        can_fuse = supports_fused_decoder(chat.family) and has_plain_head and not is_dispatched(model)
        self._paths = ["fused", "general", "plain"][0 if use_engine and can_fuse else 1 if use_engine else 2 :]
        self._engine: Engine | None = None
        self._reference = ReferenceRunner(model, chat)

    @property
    def engine(self) -> Engine:
        """The engine of the current shared-work path."""
        if self._engine is None:
            is_fused = self._paths[0] == "fused"
            self._engine = Engine(
                self._model, self._chat, is_fused, self._metadata, self._pack_tokens, self._feature_bytes
            )
        return self._engine

    def compute_margins(self, prompts: Sequence[Turn], validator: LabelValidator) -> Iterator[dict[int, float]]:
        return self._run_with_fallback(lambda runner: runner.compute_margins(prompts, validator))

    def generate_replies(self, prompts: Sequence[Turn], max_new_tokens: int) -> Iterator[dict[int, Generation]]:
        return self._run_with_fallback(lambda runner: runner.generate_replies(prompts, max_new_tokens))

    def _run_with_fallback[Result](
        self, run: Callable[[Engine | ReferenceRunner], Iterator[Result]]
    ) -> Iterator[Result]:
        if self._model.device.type == "cuda":
            torch.cuda.set_device(self._model.device)  # Triton launches its kernels on the current device.
        while self._paths[0] != "plain":
            has_results = False
            try:
                for result in run(self.engine):
                    has_results = True
                    yield result
                return
            except VPReIDError:
                raise
            except Exception as error:  # An unknown architecture can fail in any way.
                if has_results:
                    raise
                self._reject_path(error)
        self._metadata["execution_path"] = "plain"
        yield from run(self._reference)

    def _reject_path(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, PathMismatchError):
            cause = f"it raised {type(error).__name__}: {cause}"
        reason = f"The {self._paths.pop(0)} path is not used for {self._model.config.model_type}, since {cause}."
        logger.warning("%s Using the %s path, which is slower.", reason, self._paths[0])
        logger.debug("Traceback of the rejected path:", exc_info=error)
        self._metadata["fallback_reason"], self._engine = reason, None
