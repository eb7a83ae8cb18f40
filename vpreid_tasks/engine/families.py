"""The pixel budget of any model, and the adapters of the families that the fused decoder runs."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vpreid_tasks.errors import VPReIDError

PixelSettings = Mapping[str, int | bool]
TokenGrid = NDArray[np.int64]  # Indices into one image's tokens, laid out evenly over the whole image.

MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS = 64, 512
_PROBE_SIDE = 672  # A multiple of every usual token side: 14, 16, 28, 32, 42, 48 and 56 pixels.


class Family:
    """A processor that decides the token count itself. Larger images are scaled down to `max_pixels` first."""

    decoder_types: ClassVar[frozenset[str]] = frozenset()  # Text `model_type` values that the fused decoder runs.

    def __init__(self, config: Any, processor: Any, overrides: PixelSettings) -> None:
        self.config, self.processor = config, processor
        defaults = self.get_default_pixels()
        if unknown_names := sorted(set(overrides) - set(defaults)):
            raise VPReIDError(
                f"{unknown_names[0]} does not apply to a {config.model_type} model. Set {' or '.join(defaults)}."
            )
        self.pixels = {**defaults, **overrides}
        if self.pixels.get("min_pixels", 0) > self.pixels.get("max_pixels", 0):
            raise VPReIDError(f"min_pixels is above max_pixels in {self.pixels}. Set both.")

    def get_default_pixels(self) -> PixelSettings:
        return {"max_pixels": 1_048_576}

    def get_processor_options(self) -> dict[str, Any]:
        return {}

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Apply the part of the pixel budget that `get_processor_options` does not."""
        scale = (self.pixels.get("max_pixels", math.inf) / (image.width * image.height)) ** 0.5
        if scale >= 1:
            return image
        return image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.LANCZOS)

    def estimate_token_count(self, size: tuple[int, int]) -> int:
        """Estimate the tokens of an image of `size`. It affects only memory use and batching."""
        return self._probe_token_count

    def build_token_grids(self, image: Image.Image) -> list[TokenGrid]:
        """Map an image's tokens to its pixels: one grid, or tiles and then a thumbnail. Empty if unknown."""
        return []

    @cached_property
    def _probe_token_count(self) -> int:
        return count_image_tokens(self.config, self.processor, _PROBE_SIDE, self.get_processor_options()) or 1024


class DynamicResolution(Family):
    """A processor that makes one token of each square of `token_side` pixels."""

    def __init__(self, config: Any, processor: Any, overrides: PixelSettings, token_side: int = 0) -> None:
        self.token_side = token_side or config.vision_config.patch_size * config.vision_config.spatial_merge_size
        super().__init__(config, processor, overrides)

    def get_default_pixels(self) -> PixelSettings:
        token_area = self.token_side**2
        return {"min_pixels": MIN_IMAGE_TOKENS * token_area, "max_pixels": MAX_IMAGE_TOKENS * token_area}

    def get_processor_options(self) -> dict[str, Any]:
        return {"do_resize": False}

    def resize_image(self, image: Image.Image) -> Image.Image:
        return Image.fromarray(self.resize_to_tensor(image).permute(1, 2, 0).numpy())

    def resize_to_tensor(self, image: Image.Image) -> torch.Tensor:
        """Return uint8 pixels, channels first, from the same kernel that transformers' processors resize with."""
        from torchvision.transforms.v2 import functional

        size = [count * self.token_side for count in self._compute_grid_shape(image.size)]
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return functional.resize(pixels, size, int(self.processor.image_processor.resample), antialias=True)

    def estimate_token_count(self, size: tuple[int, int]) -> int:
        return math.prod(self._compute_grid_shape(size))

    def _compute_grid_shape(self, size: tuple[int, int]) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        height, width = smart_resize(size[1], size[0], self.token_side, **self.pixels)
        return height // self.token_side, width // self.token_side


class QwenVL(DynamicResolution):
    decoder_types = frozenset({"qwen2_5_vl_text", "qwen3_vl_text"})

    def get_processor_options(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self.pixels["min_pixels"], "longest_edge": self.pixels["max_pixels"]}}

    def resize_image(self, image: Image.Image) -> Image.Image:
        return image

    def build_token_grids(self, image: Image.Image) -> list[TokenGrid]:
        shape = self._compute_grid_shape(image.size)
        return [np.arange(math.prod(shape)).reshape(shape)]


class SmolVLM(Family):
    decoder_types = frozenset({"llama", "qwen2", "qwen3"})

    def get_default_pixels(self) -> PixelSettings:
        return {"split_images": False}

    def get_processor_options(self) -> dict[str, Any]:
        return {"do_image_splitting": self.pixels["split_images"]}

    def build_token_grids(self, image: Image.Image) -> list[TokenGrid]:
        # The processor writes each tile's row and column before it.
        inputs = self.processor(text=[self.processor.image_token], images=[[image]], **self.get_processor_options())
        indices = re.findall(r"<row_(\d+)_col_(\d+)>", self.processor.tokenizer.decode(inputs["input_ids"][0]))
        row_count, column_count = max(((int(row), int(column)) for row, column in indices), default=(0, 0))
        return _build_tile_grids(row_count, column_count, self.processor.image_seq_len)


class InternVL(Family):
    decoder_types = frozenset({"llama", "qwen2", "qwen3"})

    def get_default_pixels(self) -> PixelSettings:
        return {"max_tiles": 1}

    def get_processor_options(self) -> dict[str, Any]:
        return {"crop_to_patches": self.pixels["max_tiles"] > 1, "max_patches": self.pixels["max_tiles"]}

    def estimate_token_count(self, size: tuple[int, int]) -> int:
        return self.config.image_seq_length * (math.prod(self._compute_tile_shape(size)) + 1)

    def build_token_grids(self, image: Image.Image) -> list[TokenGrid]:
        return _build_tile_grids(*self._compute_tile_shape(image.size), self.config.image_seq_length)

    def _compute_tile_shape(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of tiles beside the thumbnail. A single tile is the thumbnail."""
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        images = self.processor.image_processor
        tile_size = images.size["height"], images.size["width"]
        columns, rows = get_optimal_tiled_canvas(size[::-1], tile_size, images.min_patches, self.pixels["max_tiles"])
        return (rows, columns) if rows * columns > 1 else (0, 0)


ADAPTERS: dict[str, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "internvl": InternVL,
    "qwen2_5_vl": QwenVL,
    "qwen3_vl": QwenVL,
}


def build_family(config: Any, processor: Any, overrides: PixelSettings) -> Family:
    if config.model_type in ADAPTERS:
        return ADAPTERS[config.model_type](config, processor, overrides)
    # The token side is measured, since processors name and combine their patch and merge sizes in many ways.
    large_count, small_count = (count_image_tokens(config, processor, _PROBE_SIDE // n, {}) for n in (1, 2))
    if small_count and large_count == math.isqrt(large_count) ** 2:
        token_side, remainder = divmod(_PROBE_SIDE, math.isqrt(large_count))
        if not remainder and 3 * small_count < large_count <= 5 * small_count:
            return DynamicResolution(config, processor, overrides, token_side)
    return Family(config, processor, overrides)


def count_image_tokens(config: Any, processor: Any, side: int, options: Mapping[str, Any]) -> int:
    """Count the tokens of a square image of `side` pixels, or return 0 if the processor has no placeholder token."""
    if not getattr(processor, "image_token", None) or getattr(config, "image_token_id", None) is None:
        return 0
    image = Image.new("RGB", (side, side), "gray")
    inputs = processor(text=[str(processor.image_token)], images=[[image]], return_tensors="pt", **options)
    return int((inputs["input_ids"] == config.image_token_id).sum())


def _build_tile_grids(row_count: int, column_count: int, tile_token_count: int) -> list[TokenGrid]:
    side = math.isqrt(tile_token_count)
    tiles = np.arange(row_count * column_count * side**2).reshape(row_count, column_count, side, side)
    thumbnail = tiles.size + np.arange(side**2).reshape(side, side)
    if not tiles.size:
        return [thumbnail]
    return [tiles.swapaxes(1, 2).reshape(row_count * side, column_count * side), thumbnail]
