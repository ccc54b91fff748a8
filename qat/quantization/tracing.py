"""Traces a float network with `torch.export`, into a list of ATen calls with static shapes."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch
from torch import fx, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.tflite.graph import Shape
from firmware_gen.utils.errors import InputError
from qat.layers import SHAPE_ERRORS, InputAdapter, InputSizeError
from qat.models.probing import describe_exception
from qat.models.reparametrization import copy_for_export

# These operators read only the shape or dtype of one tensor argument. Each value is the index of that argument.
SHAPE_ONLY_ARGUMENTS = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), 1),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"), 0),
}


@dataclass(eq=False)
class Call:
    """An ATen call whose result depends on the image. All other calls are constant-folded into tensors."""

    # This becomes the name of the tensor in the .tflite file and in the generated C.
    name: str
    # The operator's name, without its overload and without the trailing underscore of an in-place variant.
    op_name: str
    # The class name of the calling module if that module has no children, and otherwise None.
    module_type: str | None
    # The arguments by their names in the operator's schema, including the defaults.
    arguments: dict[str, Any]
    # The shape of the result, or of the first result if there are several.
    shape: Shape
    # The dotted path of the `nn.Module` that makes the call.
    module_path: str = ""

    @property
    def source(self) -> Any:
        """The first argument."""
        return next(iter(self.arguments.values()))

    @property
    def operands(self) -> list[Call]:
        """The arguments that depend on the image, including those inside lists."""
        return list(_iterate_calls(list(self.arguments.values())))


def trace_network(network: nn.Module, input_spec: InputSpec) -> list[Call]:
    """Return the calls that the logits depend on, in execution order, from the input image to the logits."""
    return _build_trace(network, input_spec)[0]


def trace_with_values(network: nn.Module, image: torch.Tensor) -> tuple[list[Call], dict[Call, torch.Tensor]]:
    """Return the calls, and the result of each when PyTorch runs the traced graph on `image`, a batch of one."""
    _, height, width, channels = image.shape
    calls, program, values = _build_trace(network, InputSpec(height, width, channels))
    recorder = _TensorRecorder(program.graph_module)
    placeholders = (values[node] for node in program.graph.find_nodes(op="placeholder"))
    recorder.run(*(image.clone() if isinstance(value, Call) else value for value in placeholders))
    return calls, {values[node]: tensor for node, tensor in recorder.tensors.items() if isinstance(values[node], Call)}


class _TensorRecorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.tensors: dict[fx.Node, torch.Tensor] = {}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, torch.Tensor):
            # Store a copy, because a later operator can modify the tensor in place.
            self.tensors[node] = value.clone()
        return value


def _build_trace(
    network: nn.Module, input_spec: InputSpec
) -> tuple[list[Call], torch.export.ExportedProgram, dict[fx.Node, Any]]:
    """Return the live calls, the exported program, and the `Call` or constant for each node of that program."""
    network = copy_for_export(network)
    program = _export_program(network, input_spec)
    constants = program.state_dict | program.constants
    constant_names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    modules = dict(network.named_modules())
    values: dict[fx.Node, Any] = {}
    calls: list[Call] = []
    for node in program.graph.nodes:
        if node.op == "placeholder" and (constant_name := constant_names[node.name]):
            values[node] = constants[constant_name]
        elif node.op == "placeholder":
            values[node] = Call("image", "placeholder", None, {}, _get_result_shape(node))
        elif node.op == "call_function":
            values[node] = _convert_node(node, values, modules)
        else:
            values[node] = None
        if isinstance(values[node], Call):
            calls.append(values[node])
    logits = values[program.graph.output_node().all_input_nodes[0]]
    if not isinstance(logits, Call):
        raise InputError("The network's output does not depend on the image.")
    return _select_live_calls(calls, logits), program, values


def _export_program(network: nn.Module, input_spec: InputSpec) -> torch.export.ExportedProgram:
    image = torch.zeros(1, *input_spec.shape)
    try:
        output = network(image)
    except SHAPE_ERRORS as error:
        raise InputSizeError(f"The network does not run on an image of {input_spec}: {error}.") from error
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"The network fails on an image: {type(error).__name__}: {error}") from error
    if not isinstance(output, torch.Tensor):
        raise InputError(f"The network must return one tensor of logits, not a {type(output).__name__}.")
    try:
        # Disable autograd first. Otherwise, a `no_grad` block in `forward` would be traced as a separate subgraph.
        with _suppress_diagnostics(), torch.no_grad():
            return torch.export.export(network, (image,), strict=False)
    except Exception as error:  # torch.export runs the user's code, and has many exception types of its own.
        raise InputError(
            f"torch.export cannot trace the network, so it cannot be exported. The usual cause is an `if` or a loop "
            f"that depends on a tensor's values. {describe_exception(error)}."
        ) from error


@contextmanager
def _suppress_diagnostics() -> Iterator[None]:
    """Discard logging, warnings and stderr. When torch.export fails, it prints the partial graph to stderr."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _convert_node(node: fx.Node, values: dict[fx.Node, Any], modules: dict[str, nn.Module]) -> Any:
    """Return a `Call` for `node` if it depends on the image, and otherwise evaluate it and return its value."""
    target: Any = node.target
    op_name = target.__name__.partition(".")[0].removesuffix("_")
    arguments, keywords = list(fx.map_arg(node.args, values.get)), dict(fx.map_arg(node.kwargs, values.get))
    if (index := SHAPE_ONLY_ARGUMENTS.get(op_name)) is not None and isinstance(template := arguments[index], Call):
        arguments[index] = torch.zeros(template.shape)
    depends_on_image = any(_iterate_calls([*arguments, *keywords.values()]))
    if not (depends_on_image or isinstance(target, torch._ops.HigherOrderOperator)):
        return target(*arguments, **keywords)
    module_path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0].partition("@")[0]
    is_leaf = module_path in modules and not any(modules[module_path].children())
    # If the network is inside the input wrapper `InputAdapter`, every module path starts with `network`. The call's
    # name omits that prefix.
    path_parts = module_path.split(".")[isinstance(modules[""], InputAdapter) :]
    name = ".".join(filter(None, path_parts if is_leaf and any(path_parts) else [*path_parts, op_name]))
    module_type = type(modules[module_path]).__name__ if is_leaf else None
    named_arguments = _bind_arguments(target, arguments, keywords)
    return Call(name, op_name, module_type, named_arguments, _get_result_shape(node), module_path)


def _bind_arguments(target: object, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by name. If `target` has no schema, as for `getitem`, the names are "0", "1" and so on."""
    if not isinstance(target, torch._ops.OpOverload):
        return {str(index): argument for index, argument in enumerate(arguments)}
    parameters = target._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    positional = {parameter.name: argument for parameter, argument in zip(parameters, arguments, strict=False)}
    return defaults | keywords | positional


def _get_result_shape(node: fx.Node) -> Shape:
    result = node.meta.get("val")
    first_result = result[0] if isinstance(result, list | tuple) else result
    return tuple(first_result.shape) if isinstance(first_result, torch.Tensor) else ()


def _select_live_calls(calls: list[Call], output: Call) -> list[Call]:
    live_calls = {output}
    for call in reversed(calls):
        if call in live_calls:
            live_calls.update(call.operands)
    return [call for call in calls if call in live_calls]


def _iterate_calls(values: list[Any] | tuple[Any, ...]) -> Iterator[Call]:
    """Yield each `Call` in `values` and in its nested lists and tuples."""
    for value in values:
        if isinstance(value, Call):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iterate_calls(value)
