"""Linear layers with their activation or residual addition fused in."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpreid_tasks.engine.device import has_cpu_feature

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]

_ONEDNN_ACTIVATIONS = {
    "none": ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
_TYPICAL_ROW_COUNT = 1024


def uses_onednn(weight: Tensor) -> bool:
    """Without AVX-512, torch's own matmul is a tenth faster, and oneDNN's activations are very slow."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and has_cpu_feature("avx512_f")):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def is_plain_linear(module: Any) -> bool:
    """Return False for layers with an adapter or quantised weights, whose `weight` is not the whole function."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter


class FusedLinear(nn.Module):
    """With AVX-512, it calls oneDNN on weights that are packed once, as torch.compile would after its long wait."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.out_features, self.in_features = weight.shape  # Models read these from their linear layers.
        self._activation = activation
        self._packed_weight = None
        if uses_onednn(weight):
            self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        if self._packed_weight is not None:
            name, algorithm = _ONEDNN_ACTIVATIONS[self._activation]
            return torch.ops.mkldnn._linear_pointwise(x, self._packed_weight, self.bias, name, [], algorithm)
        return _apply_activation(functional.linear(x, self.weight, self.bias), self._activation)

    def write_output(self, x: Tensor, output: Tensor) -> None:
        if self._packed_weight is None and self.bias is None:
            torch.mm(x, self.weight.T, out=output)
        else:
            output.copy_(self.forward(x))

    def add_output(self, x: Tensor, residual: Tensor) -> None:
        if self._packed_weight is None and self.bias is None:
            residual.addmm_(x, self.weight.T)
        else:
            residual.add_(self.forward(x))


class ModuleLinear:
    """The interface of `FusedLinear` for a layer that must run its own forward pass, such as an unmerged LoRA."""

    def __init__(self, module: nn.Module, activation: Activation) -> None:
        self._module, self._activation = module, activation

    def forward(self, x: Tensor) -> Tensor:
        return _apply_activation(self._module(x), self._activation)

    def write_output(self, x: Tensor, output: Tensor) -> None:
        output.copy_(self.forward(x))

    def add_output(self, x: Tensor, residual: Tensor) -> None:
        residual.add_(self.forward(x))


def build_linear(module: Any, activation: Activation = "none") -> FusedLinear | ModuleLinear:
    if is_plain_linear(module):
        return FusedLinear(module.weight, module.bias, activation)
    return ModuleLinear(module, activation)


def _apply_activation(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    if activation == "silu":
        return functional.silu(x, inplace=True)
    if activation == "gelu_tanh" and x.is_cpu and x.dtype == torch.float32:
        # (1 + tanh(u)) / 2 equals sigmoid(2u), which takes a third of the time of torch's tanh.
        slope = math.sqrt(8 / math.pi)
        return x.mul_(torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_())
    return functional.gelu(x, approximate=_ONEDNN_ACTIVATIONS[activation][1])
