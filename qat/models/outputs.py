"""Extracts the logits from a network's output. The output may be a nested container, and may hold probabilities."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from firmware_gen.utils.errors import InputError
from qat.layers import InputSizeError
from qat.models.probing import compute_relative_error, enable_parameter_gradients

# The keys and indices that lead to a tensor in nested containers.
type OutputPath = tuple[str | int, ...]

# The PyTorch functions that convert logits to probabilities or log-probabilities.
ACTIVATION_NAMES = (
    *("softmax", "log_softmax", "sigmoid", "log_sigmoid"),
    *("special_softmax", "special_log_softmax", "special_expit"),
)
# These only reshape or copy the probabilities, so the same call can be applied to the logits.
VIEW_NAMES = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "float", "to", "type_as")
# These convert between probabilities and log-probabilities of the same logits.
CONVERSION_NAMES = ("log", "exp")
FINAL_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits.softmax(1),
    lambda logits: logits.log_softmax(1),
    torch.sigmoid,
    functional.logsigmoid,
)
# If a network has several outputs, one that is stored under one of these dict keys or field names is preferred.
LOGITS_KEYS = ("logits", "logit", "out", "output", "main")
# Added to probabilities before the logarithm. It is half an LSB of an int8 softmax.
MIN_PROBABILITY = 1 / 512
# The tolerance of the checks that an output equals a softmax or sigmoid of the logits, or sums to 1.
PROBABILITY_TOLERANCE = 1e-4


class ActivationRecorder(TorchFunctionMode):
    """Records the input of each softmax and sigmoid, keyed by the result and by each reshape of that result."""

    def __init__(self) -> None:
        super().__init__()
        self.logits_by_result = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        source: Any = arguments[0] if arguments else keywords.get("input")
        logits = None
        if name in ACTIVATION_NAMES:
            logits = source
        elif name == "sigmoid_":
            logits = source.clone()
        elif name in VIEW_NAMES + CONVERSION_NAMES and arguments and source in self.logits_by_result:
            logits = self.logits_by_result[source]
            if name in VIEW_NAMES:
                logits = function(logits.contiguous(), *arguments[1:], **keywords)
        result = function(*arguments, **keywords)
        if logits is not None:
            self.logits_by_result[result] = logits
        return result


@dataclass(frozen=True)
class LogitsSelector:
    """Calls a network, and returns its logits as [batch, classes]."""

    path: OutputPath = ()
    # Whether the output is the result of a softmax or sigmoid. If so, that function's input is returned as the logits.
    removes_activation: bool = False
    # Whether to return the logarithm of the output. This is for probabilities that no single softmax produced, such as
    # the mean of an ensemble.
    takes_logarithm: bool = False

    def __call__(self, network: nn.Module, inputs: Tensor) -> Tensor:
        logits: Tensor
        if self.removes_activation:
            outputs, logits_by_result = _run_with_recorder(network, inputs)
            logits = logits_by_result[outputs[self.path]]
        else:
            logits = dict(flatten_output(network(inputs)))[self.path]
        logits = logits if logits.ndim == 2 else logits.reshape(inputs.shape[0], -1)
        return (logits + MIN_PROBABILITY).log() if self.takes_logarithm else logits


def flatten_output(output: object, path: OutputPath = ()) -> Iterator[tuple[OutputPath, Tensor]]:
    """Yield each floating-point tensor in nested tuples, lists, mappings and dataclasses."""
    children: Mapping[Any, object] = {}
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield path, output
    elif isinstance(output, Mapping):
        children = output
    elif dataclasses.is_dataclass(output):
        children = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple | list):
        children = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    for key, child in children.items():
        yield from flatten_output(child, (*path, key))


def find_logits(
    network: nn.Module, inputs: Tensor, class_count: int | None, evaluation_logits: Tensor | None = None
) -> tuple[LogitsSelector, Tensor]:
    """Return the selector for the network's current mode (training or evaluation), and the logits of `inputs`.

    `inputs` is a batch of two or more images. In training mode, pass the logits of evaluation mode in
    `evaluation_logits`. The output that is closest to them is selected, and the other outputs count as auxiliary.
    """
    outputs, logits_by_result = _run_with_recorder(network, inputs.clone())
    image_count = len(inputs)
    candidates: dict[LogitsSelector, Tensor] = {}
    for path in _select_by_shape(outputs, image_count, class_count):
        scores, source = outputs[path].reshape(image_count, -1), logits_by_result.get(outputs[path])
        removes_activation = source is not None and _is_final_activation(source.reshape(image_count, -1), scores)
        logits = source.reshape(image_count, -1) if removes_activation else scores
        takes_logarithm = _is_distribution(logits)
        logits = (logits + MIN_PROBABILITY).log() if takes_logarithm else logits
        candidates[LogitsSelector(path, removes_activation, takes_logarithm)] = logits
    named_selectors = [selector for selector in candidates if selector.path[-1:] and selector.path[-1] in LOGITS_KEYS]
    selectors = named_selectors or list(candidates)
    if evaluation_logits is not None:
        selector = min(selectors, key=lambda selector: compute_relative_error(evaluation_logits, candidates[selector]))
    else:
        selector = selectors[0] if len(selectors) == 1 else _select_main_output(network, inputs, selectors)
    return selector, candidates[selector]


def _run_with_recorder(network: nn.Module, inputs: Tensor) -> tuple[dict[OutputPath, Tensor], Any]:
    recorder = ActivationRecorder()
    with recorder:
        output = network(inputs)
    return dict(flatten_output(output)), recorder.logits_by_result


def _select_by_shape(outputs: dict[OutputPath, Tensor], image_count: int, class_count: int | None) -> list[OutputPath]:
    """Return the paths of the outputs that have `class_count` values per image. None accepts any count.

    If no output matches and `class_count` is 2, return those that have a single logit per image.
    """
    if not outputs:
        raise InputError("The network returns no floating-point tensor. It must return logits or probabilities.")
    value_counts = {
        path: output.numel() // image_count
        for path, output in outputs.items()
        if output.numel() % image_count == 0
        and (output.ndim == 1 or (output.shape[:1] == (image_count,) and output[0].squeeze().ndim <= 1))
    }
    paths = [path for path, value_count in value_counts.items() if class_count in (None, value_count)]
    paths = paths or [path for path, value_count in value_counts.items() if (class_count, value_count) == (2, 1)]
    if not paths:
        shapes = " and ".join(str(list(output.shape)) for output in outputs.values())
        # If the input size is wrong, `view(-1, n)` changes the number of rows. A wrong row count suggests that cause.
        has_wrong_row_count = all(output.shape[:1] != (image_count,) for output in outputs.values())
        raise (InputSizeError if has_wrong_row_count else InputError)(
            f"The network returns {shapes} for {image_count} images. "
            f"It must return [1, {class_count or 'classes'}] logits for each image."
        )
    return paths


def _is_final_activation(logits: Tensor, scores: Tensor) -> bool:
    """Return whether `scores` is one of `FINAL_ACTIVATIONS` of `logits`.

    This is False for a softmax over another axis, and for a result that was later modified in place.
    """
    return any(
        compute_relative_error(scores, activation(logits)) <= PROBABILITY_TOLERANCE for activation in FINAL_ACTIVATIONS
    )


def _is_distribution(scores: Tensor) -> bool:
    return scores.shape[1] > 1 and bool(
        (scores >= 0).all() and ((scores.sum(1) - 1).abs() <= PROBABILITY_TOLERANCE).all()
    )


def _select_main_output(network: nn.Module, inputs: Tensor, selectors: list[LogitsSelector]) -> LogitsSelector:
    """Return the selector of the output that depends on the most parameters.

    Raise InputError if the first output depends on a parameter that the selected output does not.
    """
    dependencies = {selector: find_used_parameters(network, inputs, selector) for selector in selectors}
    main_selector = max(selectors, key=lambda selector: len(dependencies[selector]))
    if not dependencies[selectors[0]] <= dependencies[main_selector]:
        paths = " and ".join("output" + "".join(f"[{key!r}]" for key in selector.path) for selector in selectors)
        raise InputError(
            f"The network's main output is ambiguous: {paths} all have the shape of logits. In evaluation mode, "
            "return only the main output, or return a dict with the key 'logits'."
        )
    return main_selector


def find_used_parameters(network: nn.Module, inputs: Tensor, selector: LogitsSelector) -> set[str]:
    """Return the names of the parameters, frozen or not, that the selected output depends on."""
    with enable_parameter_gradients(network) as parameters:
        logits = selector(network, inputs.clone())
        if not logits.requires_grad:
            return set()
        nodes, pending = set(), [logits.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [source for source, _ in node.next_functions]
    leaves = {getattr(node, "variable", None) for node in nodes}
    return {name for name, parameter in parameters.items() if parameter in leaves}
