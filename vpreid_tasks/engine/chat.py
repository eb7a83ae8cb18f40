"""A model's own chat template, tokenizer and processor, applied to whole prompts."""

from collections.abc import Sequence
from typing import Any, Protocol

from PIL import Image

from vpreid_tasks.engine.families import Family
from vpreid_tasks.engine.template import ChatTemplate, Layout
from vpreid_tasks.errors import VPReIDError


class ImageSource(Protocol):
    @property
    def key(self) -> str:
        """Equal for equal pixels."""

    @property
    def size(self) -> tuple[int, int]: ...

    def load(self) -> Image.Image: ...


Turn = Sequence[str | ImageSource]


def get_images(prompt: Turn) -> list[ImageSource]:
    return [part for part in prompt if not isinstance(part, str)]


def get_layout(prompt: Turn) -> Layout:
    return tuple([part if isinstance(part, str) else None for part in prompt])


class ChatProcessor:
    def __init__(self, processor: Any, family: Family, template: ChatTemplate) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.family = family
        self.template = template
        self._rendered_prompts: dict[Layout, str] = {}

    def render_prompt(self, prompt: Turn) -> str:
        layout = get_layout(prompt)
        if layout not in self._rendered_prompts:
            self._rendered_prompts[layout] = self.template.render_prompt(layout)
        return self._rendered_prompts[layout]

    def build_inputs(self, prompts: Sequence[Turn], padding_side: str = "right") -> Any:
        """Return the inputs of a plain forward pass."""
        texts = [self.render_prompt(prompt) for prompt in prompts]
        images = [[self.family.resize_image(image.load()) for image in get_images(prompt)] for prompt in prompts]
        # Padding changes the tokenizer's state, which the image loading threads share.
        padding = {"padding": True, "padding_side": padding_side} if len(prompts) > 1 else {"padding": False}
        return self.processor(
            text=texts,
            images=images if any(images) else None,
            return_tensors="pt",
            add_special_tokens=self.requires_bos_token(texts[0]),
            **padding,
            **self.family.get_processor_options(),
        )

    def get_label_ids(self, labels: Sequence[str]) -> list[int]:
        """Return the token of each label as the first word of a reply."""
        prompt = self.template.render_prompt(("?",))
        prompt_ids, label_ids = self.tokenizer.encode(prompt, add_special_tokens=False), []
        for label in labels:
            token_ids = self.tokenizer.encode(prompt + self.template.label_prefix + label, add_special_tokens=False)
            if token_ids[:-1] != prompt_ids:
                raise VPReIDError(f"'{label}' is not one token for this model. Name two that are, as labels=yes/no.")
            label_ids.append(token_ids[-1])
        return label_ids

    def requires_bos_token(self, text: str) -> bool:
        """Return whether the tokenizer must add the BOS token, which some templates write themselves."""
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
