"""Checks that a model answers with the two labels, before any of its scores is stored."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vpreid_tasks.errors import VPReIDError

CHECKED_PROMPT_COUNT = 3


class LabelValidator:
    """Checks the first batch that it is given, and writes `label_mass` to `metadata`."""

    def __init__(self, tokenizer: Any, label_ids: Sequence[int], min_mass: float, metadata: dict[str, Any]) -> None:
        self.label_ids = label_ids  # Yes, then No.
        self._tokenizer, self._min_mass, self._metadata = tokenizer, min_mass, metadata
        self._is_checked = False

    def check_logits(self, logits: Tensor) -> None:
        if not self._is_checked:
            probabilities = logits[:CHECKED_PROMPT_COUNT].softmax(-1).mean(0)
            self.check_mass(float(probabilities[list(self.label_ids)].sum()), probabilities.topk(3).indices.tolist())

    def check_mass(self, mass: float, top_token_ids: Sequence[int]) -> None:
        self._is_checked = True
        self._metadata["label_mass"] = round(mass, 4)
        if not mass < self._min_mass:  # The store reports NaN as an overflow.
            return
        words = [self._tokenizer.decode([token_id]) for token_id in top_token_ids]
        if "think" in words[0].lower():
            cause = "It reasons before it answers. Use its Instruct checkpoint."
        elif words[0].strip().lower() in ("yes", "no"):
            cause = "It spells them another way. Name that spelling, as in labels=yes/no."
        else:
            cause = "It starts a sentence or a refusal. Check that it is an Instruct checkpoint with its own template."
        raise VPReIDError(
            f"The model is not answering Yes or No: they get {mass:.1%} of its first token's probability, below "
            f"min_label_mass={self._min_mass:g}. Its most probable tokens are {words}. {cause}"
        )
