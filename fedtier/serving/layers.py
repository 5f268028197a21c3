"""The built-in models as ONNX nodes. Tracing them with `torch.onnx` would take many times longer than all the rest."""

from collections.abc import Callable
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from fedtier.common.task.spec import TaskSpec
from fedtier.serving.graph import OPSET, ROWS

IR_VERSION = 10
Operator = tuple[str, dict[str, Any]]  # with its attributes; its inputs are the layer's input and parameters


def _conv(layer: nn.Conv2d) -> Operator | None:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return None
    return "Conv", {
        "strides": layer.stride,
        "pads": 2 * layer.padding,
        "dilations": layer.dilation,
        "group": layer.groups,
    }


def _pool(layer: nn.MaxPool2d) -> Operator | None:
    size = layer.kernel_size
    usual = (layer.stride, layer.padding, layer.dilation, layer.ceil_mode) == (size, 0, 1, False)
    return ("MaxPool", {"kernel_shape": [size] * 2, "strides": [size] * 2}) if usual and isinstance(size, int) else None


_OPERATORS: dict[type, Callable[[Any], Operator | None]] = {
    nn.Flatten: lambda layer: ("Flatten", {}) if (layer.start_dim, layer.end_dim) == (1, -1) else None,
    nn.Linear: lambda layer: ("Gemm", {"transB": 1}),
    nn.ReLU: lambda layer: ("Relu", {}),
    nn.Conv2d: _conv,
    nn.MaxPool2d: _pool,
}


def written_out(module: nn.Module, spec: TaskSpec) -> onnx.ModelProto | None:
    """None for any module but a plain sequence of the built-in models' layers."""
    if type(module) is not nn.Sequential or spec.integers:
        return None
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        return None
    nodes, weights, x, flat = [], [], "x", len(spec.shape) == 1
    for number, layer in enumerate(module):
        operator = _OPERATORS[type(layer)](layer) if type(layer) in _OPERATORS else None
        flat = flat or isinstance(layer, nn.Flatten)
        if operator is None or (isinstance(layer, nn.Linear) and not flat):
            return None
        own = [
            numpy_helper.from_array(tensor.detach().cpu().numpy(), f"layers.{number}.{name}")
            for name in ("weight", "bias")
            if (tensor := getattr(layer, name, None)) is not None
        ]
        nodes.append(helper.make_node(operator[0], [x, *(w.name for w in own)], [x := f"x{number}"], **operator[1]))
        weights += own
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [ROWS, *shape])]
        for name, shape in (("x", spec.shape), (x, [spec.outputs]))
    ]
    body = helper.make_graph(nodes, "model", ends[0], ends[1], weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
