"""Prompts to token segments, without running the processor on each prompt."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpreid_tasks.engine.chat import ChatProcessor, ImageSource, Turn
from vpreid_tasks.engine.template import Layout
from vpreid_tasks.engine.tree import Integers, Segment
from vpreid_tasks.errors import VPReIDError

_TOKEN_TYPE_NAMES = ("token_type_ids", "mm_token_type_ids")
_TEXT_INPUT_NAMES = {"input_ids", "attention_mask", *_TOKEN_TYPE_NAMES}
_EMPTY = np.zeros(0, np.int64)


class ProcessedImages(NamedTuple):
    token_ids: list[Integers]  # What each image's placeholder expands to.
    encoder_inputs: dict[str, Any]


class SegmentTokenizer:
    """Reproduces the processor's token IDs, token types and position IDs from parts that are computed once."""

    def __init__(self, model: Any, chat: ChatProcessor) -> None:
        self._model, self._chat = model, chat
        self.image_token_id: int = model.config.image_token_id
        self._placeholder = str(chat.processor.image_token)
        (self._placeholder_id,) = chat.tokenizer.encode(self._placeholder, add_special_tokens=False)
        self._added_ids = set(chat.tokenizer.added_tokens_decoder)
        self._surrounding_texts: dict[int, list[tuple[str, str]]] = {}
        self._positions: dict[tuple[int, tuple[int, int]], tuple[Integers, Integers]] = {}
        self._blank_image = chat.family.resize_image(Image.new("RGB", (64, 128), "gray"))
        inputs = self._run_processor([self._placeholder], [[self._blank_image]])
        token_ids = np.asarray(inputs["input_ids"][0])
        self._typed_token_ids = {
            name: np.unique(token_ids[np.asarray(inputs[name][0]) == 1]) for name in _TOKEN_TYPE_NAMES if name in inputs
        }
        self.position_row_count = len(self.compute_position_ids(token_ids[None], inputs))

    def tokenize_text(self, prompt: Turn, image_count: int) -> list[Integers]:
        """Return the token IDs before, between and after the images of `prompt`."""
        text = self._chat.render_prompt(prompt)
        first, *others = text.split(self._placeholder)
        if len(others) != image_count:
            raise VPReIDError(f"The prompt's text contains {self._placeholder}. Remove it from the template.")
        # Tokenized as a whole, since plain text around an image can merge with its neighbour into one token.
        for (before, after), other in zip(self._get_surrounding_texts(image_count), others, strict=True):
            first += f"{before}{self._placeholder}{after}{other}"
        token_ids = np.array(self._chat.tokenizer.encode(first, add_special_tokens=self._chat.requires_bos_token(text)))
        first_ids, *other_ids = np.split(token_ids, np.flatnonzero(token_ids == self._placeholder_id))
        return [first_ids, *(ids[1:] for ids in other_ids)]

    def process_images(self, images: Sequence[Image.Image]) -> ProcessedImages:
        """Run the processor on resized `images`. Thread-safe."""
        inputs = self._run_processor([self._placeholder] * len(images), [[image] for image in images])
        rows = [np.asarray(row) for row in inputs["input_ids"]]
        encoder_inputs = {name: value for name, value in inputs.items() if name not in _TEXT_INPUT_NAMES}
        return ProcessedImages([row[self._find_image_span(row)] for row in rows], encoder_inputs)

    def set_image_tokens(self, segments: Sequence[Segment], processed: ProcessedImages) -> None:
        keys = [(len(ids), segment.image.size) for segment, ids in zip(segments, processed.token_ids, strict=True)]  # type: ignore[union-attr]
        if any(key not in self._positions for key in keys):
            # At least one text token follows each image, and its position gives the advance.
            padded_ids = np.zeros((len(keys), max(map(len, processed.token_ids)) + 1), np.int64)
            for row, token_ids in zip(padded_ids, processed.token_ids, strict=True):
                row[: len(token_ids)] = token_ids
            position_ids = self.compute_position_ids(padded_ids, processed.encoder_inputs)
            for index, key in enumerate(keys):
                self._positions[key] = position_ids[:, index, : key[0]].copy(), position_ids[:, index, key[0]].copy()
        for segment, key, token_ids in zip(segments, keys, processed.token_ids, strict=True):
            segment.length, segment.token_ids = len(token_ids), token_ids
            segment.position_ids, segment.position_advance = self._positions[key]

    def compute_token_types(self, token_ids: Integers) -> dict[str, Tensor]:
        return {name: torch.from_numpy(np.isin(token_ids, ids)).long() for name, ids in self._typed_token_ids.items()}

    def compute_position_ids(self, token_ids: Integers, image_inputs: Mapping[str, Any]) -> Integers:
        """Return the model's own position IDs for unpadded `token_ids`, as position rows by batch by tokens."""
        input_ids = torch.from_numpy(token_ids)
        text_inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        inputs = {**image_inputs, **text_inputs, **self.compute_token_types(token_ids)}
        return self._model._prepare_position_ids_for_generation(input_ids, inputs).numpy().reshape(-1, *token_ids.shape)

    def _get_surrounding_texts(self, image_count: int) -> list[tuple[str, str]]:
        """Return the plain text that the processor writes before and after each image, such as newlines or a number."""
        if image_count and image_count not in self._surrounding_texts:
            separator, decode = "\nseparator\n", self._chat.tokenizer.decode
            inputs = self._run_processor(
                [separator.join([self._placeholder] * image_count)], [[self._blank_image] * image_count]
            )
            expansion = decode(self.process_images([self._blank_image]).token_ids[0])
            self._surrounding_texts[image_count] = [
                text.partition(expansion)[::2] for text in decode(inputs["input_ids"][0]).split(separator)
            ]
        return self._surrounding_texts.get(image_count, [])

    def _find_image_span(self, token_ids: Integers) -> slice:
        """Return the span from the first to the last image token, extended over adjacent special tokens."""
        indices = np.flatnonzero(token_ids == self.image_token_id)
        start, stop = indices[0], indices[-1] + 1
        while start and token_ids[start - 1] in self._added_ids and not self._is_whitespace(token_ids[start - 1]):
            start -= 1
        while stop < len(token_ids) and token_ids[stop] in self._added_ids and not self._is_whitespace(token_ids[stop]):
            stop += 1
        return slice(start, stop)

    def _is_whitespace(self, token_id: int) -> bool:
        """Gemma's tokenizers list runs of newlines among their added tokens."""
        return self._chat.tokenizer.convert_ids_to_tokens(int(token_id)).isspace()

    def _run_processor(self, texts: list[str], images: list[list[Image.Image]]) -> Any:
        return self._chat.processor(
            text=texts,
            images=images,
            text_kwargs={"add_special_tokens": False, "padding": False, "return_tensors": None},
            images_kwargs={"return_tensors": "pt", **self._chat.family.get_processor_options()},
        )


class SegmentTable:
    """Converts one job's prompts to segments, with one object for each distinct text or image."""

    def __init__(self, tokenizer: SegmentTokenizer, estimate_token_count: Callable[[tuple[int, int]], int]) -> None:
        self._tokenizer, self._estimate_token_count = tokenizer, estimate_token_count
        self._texts: dict[bytes, Segment] = {}
        self._images: dict[str, Segment] = {}
        self._layouts: dict[Layout, tuple[list[Any], list[tuple[int, int]]]] = {}

    def split_prompts(self, prompts: Sequence[Turn]) -> tuple[list[tuple[Segment, ...]], list[tuple[Segment, ...]]]:
        """Return each prompt's segments, and each prompt's image segments. It runs once per pair, so it is inlined."""
        all_segments, all_images = [], []
        for prompt in prompts:
            layout = tuple([part if isinstance(part, str) else None for part in prompt])
            segments, slots = self._layouts.get(layout) or self._add_layout(layout, prompt)
            images = []
            for segment_index, part_index in slots:
                image: Any = prompt[part_index]
                segments[segment_index] = segment = self._images.get(image.key) or self._add_image(image)
                images.append(segment)
            all_segments.append(tuple(segments))
            all_images.append(tuple(images))
        return all_segments, all_images

    def get_text_segment(self, token_ids: Integers) -> Segment:
        key = token_ids.tobytes()
        if key not in self._texts:
            length, row_count = len(token_ids), self._tokenizer.position_row_count
            position_ids = np.tile(np.arange(length), (row_count, 1))
            self._texts[key] = Segment(length, token_ids, position_ids, np.full(row_count, length))
        return self._texts[key]

    def _add_image(self, image: ImageSource) -> Segment:
        self._images[image.key] = Segment(self._estimate_token_count(image.size), _EMPTY, _EMPTY, _EMPTY, image)
        return self._images[image.key]

    def _add_layout(self, layout: Layout, prompt: Turn) -> tuple[list[Any], list[tuple[int, int]]]:
        """Return the text segments with gaps for images, and each image's index among the segments and the parts."""
        part_indices = [index for index, part in enumerate(layout) if part is None]
        segments: list[Any] = []
        slots = []
        for token_ids, part_index in zip_longest(
            self._tokenizer.tokenize_text(prompt, len(part_indices)), part_indices
        ):
            if len(token_ids):
                segments.append(self.get_text_segment(token_ids))
            if part_index is not None:
                slots.append((len(segments), part_index))
                segments.append(None)
        self._layouts[layout] = segments, slots
        return segments, slots
