"""A copy of a model with faster layers and shared weights. The model itself stays as loaded, as the reference."""

import copy
import inspect
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vpreid_tasks.engine.attention import has_flash_attention, run_dense_attention, run_flash_attention
from vpreid_tasks.engine.linear import Activation, FusedLinear, is_plain_linear

_DENSE_ATTENTION = "vpreid_vision"
_FLASH_ATTENTION = "vpreid_vision_flash"  # transformers passes all images in one call only if the name has "flash".
_ACTIVATIONS: dict[str, Activation] = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu", "SiLUActivation": "silu"}
_ACTIVATION_NAMES = {"fc1": "activation_fn", "linear_fc1": "act_fn"}  # By the linear layer that precedes each.


def build_optimized_model(model: Any, include_decoder: bool) -> Any:
    if is_dispatched(model):  # accelerate's hooks are bound to the original modules.
        return model
    decoder = model.get_decoder()
    shared_modules = [model.get_output_embeddings(), *([] if include_decoder else [decoder])]
    # A quantised layer keeps its state outside its parameters too.
    shared_modules += [m for m in model.modules() if isinstance(m, nn.Linear) and not is_plain_linear(m)]
    memo = {id(part): part for part in chain(model.parameters(), model.buffers(), shared_modules)}
    optimized = copy.deepcopy(model, memo)
    for component in optimized.base_model.children():
        if component is not decoder:
            if component is not optimized.get_decoder():
                _replace_vision_attention(component, next(model.parameters()))
            for module in list(component.modules()):
                _replace_layers(module)
    return optimized


def is_dispatched(model: Any) -> bool:
    """Return whether `device_map` spread the model over several devices, or offloaded a part of it."""
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def _replace_vision_attention(tower: nn.Module, like: Tensor) -> None:
    takes_packed_images = any("cu_seqlens" in inspect.signature(m.forward).parameters for m in tower.modules())
    name = _FLASH_ATTENTION if takes_packed_images and has_flash_attention(like) else _DENSE_ATTENTION
    for module in tower.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "_attn_implementation", None) == "sdpa" and not config.sub_configs:
            config._attn_implementation_internal = name


def _replace_layers(module: Any) -> None:
    for name, child in list(module.named_children()):
        if is_plain_linear(child):
            activation_name = _ACTIVATION_NAMES.get(name, "")
            activation = _ACTIVATIONS.get(type(getattr(module, activation_name, None)).__name__, "none")
            setattr(module, name, FusedLinear(child.weight, child.bias, activation))
            if activation != "none":
                setattr(module, activation_name, nn.Identity())
        elif type(child) is nn.Conv2d:
            # Otherwise the patches stay transposed in memory, and every layer copies them.
            child.register_forward_hook(lambda _, __, patches: patches.contiguous(memory_format=torch.channels_last))
        elif type(getattr(child, "proj", None)) is nn.Conv3d:
            # These patches arrive flattened, so the convolution is a matmul, which is far faster.
            setattr(module, name, FusedLinear(child.proj.weight.flatten(1), child.proj.bias))


def _run_vision_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if "cu_seq_lens_q" in options:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        cu_seqlens, max_seqlens = [options["cu_seq_lens_q"]] * 2, [options["max_length_q"]] * 2
        return run_flash_attention(query, key, value, cu_seqlens, max_seqlens, scale, is_causal=False), None
    if attention_mask is not None or not query.is_cpu:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = query.new_empty(query.transpose(1, 2).shape)
    run_dense_attention(query, key, value, None, scale, output.transpose(1, 2))
    return output, None


AttentionInterface.register(_DENSE_ATTENTION, _run_vision_attention)
AttentionInterface.register(_FLASH_ATTENTION, _run_vision_attention)
AttentionMaskInterface.register(_DENSE_ATTENTION, sdpa_mask)
