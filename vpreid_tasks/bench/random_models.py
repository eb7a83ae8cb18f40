"""Checkpoints of real models' sizes with random weights, which take as long to run as the real ones."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_TOKENIZER = "HuggingFaceTB/SmolVLM-256M-Instruct"  # Any English tokenizer gives about the same prompt lengths.
_TOKENS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_MROPE = {"rope_type": "default", "mrope_interleaved": True}


class ModelSize(NamedTuple):
    hub_name: str  # The real model.
    model_type: str
    text_config: dict[str, Any]
    vision_config: dict[str, Any]


RANDOM_MODELS = {
    "random-qwen3-vl-2b": ModelSize(
        "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3_vl",
        {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
        | {"rope_parameters": {**_MROPE, "rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
        | {"deepstack_visual_indexes": [5, 11, 17]},
    ),
    "random-qwen3.5-0.8b": ModelSize(
        "Qwen/Qwen3.5-0.8B",
        "qwen3_5",
        {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248320}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "partial_rotary_factor": 0.25}
        | {"rope_parameters": {**_MROPE, "rope_theta": 1e7, "mrope_section": [11, 11, 10]}},
        {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024},
    ),
}


def build_random_model(name: str, cache_directory: Path) -> Path:
    """Return the directory of the checkpoint `name`, which is built once. The larger takes 4.3 GB."""
    directory = cache_directory / "bench" / name
    if directory.is_dir():
        return directory
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    from vpreid_tasks.engine.device import pick_device

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=hf_hub_download(_TOKENIZER, "tokenizer.json"), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_tokens([f"<|{token}|>" for token in _TOKENS.values()], special_tokens=True)
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for kind, token in _TOKENS.items()}
    _, model_type, text_config, vision_config = RANDOM_MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=vision_config, tie_word_embeddings=True, **ids
    )
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    torch.manual_seed(0)
    with pick_device():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        staged = Path(temporary_directory) / name
        model.save_pretrained(staged)
        transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(staged)
        staged.rename(directory)
    return directory
