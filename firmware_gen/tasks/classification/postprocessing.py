"""Converts a classifier's outputs to a class, its probability, an out-of-distribution (OOD) flag and an accepted flag.

The generated C API performs the same integer arithmetic, with the lookup table that this module computes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from firmware_gen.tflite.graph import Graph, Tensor
from firmware_gen.tflite.metadata import ModelMetadata
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

# Probability 1.0 in fixed point.
PROBABILITY_ONE = 10_000
# exp(0) in the softmax table. With at most MAX_CLASSES classes, the sum of exponentials fits in 32 bits on the device.
EXP_TABLE_ONE = 2**16 - 1
MAX_CLASSES = 2**16
# The class index for a model that is not a classifier. The C API uses the same value.
NO_CLASS = -1
# Operators that change only the shape or the type of their input.
VALUE_PRESERVING_KINDS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE")


@dataclass(frozen=True)
class ClassPrediction:
    index: int
    # The probability of class `index`, times PROBABILITY_ONE. None if the scores are not 8-bit integers.
    fixed_point_probability: int | None = None
    # Whether the image resembles the training data. None if the model has no OOD output.
    is_in_distribution: bool | None = None
    # Whether the image is not OOD, and the probability reaches the threshold of class `index`, if there is one.
    is_accepted: bool = True

    @property
    def probability(self) -> float | None:
        return None if self.fixed_point_probability is None else self.fixed_point_probability / PROBABILITY_ONE

    def apply_thresholds(self, thresholds: Sequence[int] | None) -> ClassPrediction:
        """Return a copy whose `is_accepted` follows `thresholds`, the lowest fixed-point probability of each class."""
        meets_threshold = thresholds is None or (self.fixed_point_probability or 0) >= thresholds[self.index]
        return replace(self, is_accepted=meets_threshold and self.is_in_distribution is not False)


class Postprocessor:
    """Interprets output 0 of a graph, which holds logits, probabilities, one binary score or a class index."""

    # The code generation templates read the constant through this attribute.
    probability_one = PROBABILITY_ONE

    def __init__(self, graph: Graph, metadata: ModelMetadata | None) -> None:
        self.output_tensors, self.score_tensor = graph.outputs, graph.outputs[0]
        self.temperature = metadata.temperature if metadata else 1.0
        # `known_output` is the index of the output whose score says whether the image is in-distribution.
        self.ood_output_index = metadata.known_output if metadata else None
        # The lowest accepted fixed-point probability of each class. `Model` sets it if the file has thresholds.
        self.thresholds: Sequence[int] | None = None
        producers = graph.find_producers()
        last_operator = producers.get(self.score_tensor)
        while last_operator and last_operator.kind in VALUE_PRESERVING_KINDS:
            last_operator = producers.get(last_operator.inputs[0])
        self.outputs_class_index = False
        # An output with one element is the score of class 1 of a binary classifier.
        self.has_single_score = self.score_tensor.size == 1
        self.class_count = 2 if self.has_single_score else self.score_tensor.size
        if last_operator and last_operator.kind in ("ARG_MAX", "ARG_MIN") and self.has_single_score:
            self.outputs_class_index, self.has_single_score = True, False
            self.class_count = last_operator.inputs[0].size
        self._non_class_tensor = None if metadata else _find_non_class_tensor(graph)
        self.is_classifier = self._non_class_tensor is None
        if not self.is_classifier:
            self.class_count = 0
        self.outputs_logits = not (last_operator and last_operator.kind in ("SOFTMAX", "LOGISTIC"))
        self.applies_softmax = self.outputs_logits and not self.has_single_score

    def require_classifier(self, feature: str) -> None:
        """Raise an `InputError` that names `feature` unless output 0 holds class scores."""
        if tensor := self._non_class_tensor:
            raise InputError(
                f"{feature} needs a classifier, and this model is not one: its first output holds a "
                f"{list(tensor.shape)} tensor, not one score per class. `firmware_gen` can still build it, "
                "`firmware_gen verify` checks that it is bit-exact, and `firmware_gen run` prints its raw outputs."
            )

    @cached_property
    def lookup_table(self) -> Array | None:
        """The 256-entry uint16 table for fixed-point probabilities, or None if the model's scores do not allow one.

        With `applies_softmax`, entry i is the softmax numerator of a logit that is i LSBs below the largest.
        Otherwise, entry i is the probability of the score that is i LSBs above the minimum of its type.
        """
        if self.score_tensor.dtype.itemsize != 1 or not 0 < self.class_count <= MAX_CLASSES:
            return None
        if self.applies_softmax:
            exponentials = EXP_TABLE_ONE * np.exp(-np.arange(256) * float(self.score_tensor.scale) / self.temperature)
            return np.asarray(exponentials.round(), np.uint16)
        all_scores = np.arange(256) + np.iinfo(self.score_tensor.dtype).min
        return np.asarray((PROBABILITY_ONE * self._compute_elementwise_probability(all_scores)).round(), np.uint16)

    @property
    def probability_count(self) -> int:
        """The number of classes that have a fixed-point probability: all of them, or none."""
        return 0 if self.lookup_table is None else self.class_count

    @property
    def binary_threshold(self) -> float:
        """For a binary classifier with one score, the real-valued score at which class 1 has a probability of 50%."""
        return 0.0 if self.outputs_logits else 0.5

    @property
    def quantized_binary_threshold(self) -> float:
        """`binary_threshold` in the score tensor's own type: the smallest stored score that selects class 1."""
        if not self.score_tensor.is_quantized:
            return self.binary_threshold if self.score_tensor.dtype.kind == "f" else 0
        return int(np.ceil(self.binary_threshold / float(self.score_tensor.scale))) + self.score_tensor.zero_point

    def predict_class(self, outputs: list[Array]) -> ClassPrediction:
        """Return the top-1 prediction from the flattened output tensors of one inference."""
        if not self.is_classifier:
            return ClassPrediction(NO_CLASS, is_accepted=False)
        scores, is_in_distribution = outputs[0], None
        if self.outputs_class_index:
            index = int(scores[0])
        elif self.has_single_score:
            index = int(scores[0] >= self.quantized_binary_threshold)
        else:
            index = int(scores.argmax())
        if (ood_index := self.ood_output_index) is not None:
            is_in_distribution = bool(outputs[ood_index][0] >= self.output_tensors[ood_index].zero_point)
        probability = self._compute_fixed_point_probability(scores, index)
        return ClassPrediction(index, probability, is_in_distribution).apply_thresholds(self.thresholds)

    def compute_probabilities(self, scores: Array) -> Array:
        """Return the floating-point probability of every class, from the flattened output 0."""
        if self.outputs_class_index:
            return np.asarray(np.arange(self.class_count) == scores[0], float)
        if self.has_single_score:
            (positive_probability,) = self._compute_elementwise_probability(scores)
            return np.array([1 - positive_probability, positive_probability])
        if not self.outputs_logits:
            return self._compute_elementwise_probability(scores)
        if self.lookup_table is None:
            logits = self._dequantize(scores)
            exponentials = np.exp((logits - logits.max()) / self.temperature)
        else:
            exponentials = self._look_up_exponentials(scores)
        return np.asarray(exponentials / exponentials.sum())

    def _compute_fixed_point_probability(self, scores: Array, class_index: int) -> int | None:
        if self.lookup_table is None:
            return None
        if self.applies_softmax:
            exponentials = self._look_up_exponentials(scores)
            total = exponentials.sum()
            return int((exponentials[class_index] * PROBABILITY_ONE + total // 2) // total)
        score = int(scores[0 if self.has_single_score else class_index])
        probability = int(self.lookup_table[score - np.iinfo(scores.dtype).min])
        return PROBABILITY_ONE - probability if self.has_single_score and class_index == 0 else probability

    def _look_up_exponentials(self, scores: Array) -> Array:
        assert self.lookup_table is not None
        return np.asarray(self.lookup_table[int(scores.max()) - scores.astype(int)], np.int64)

    def _compute_elementwise_probability(self, scores: Array) -> Array:
        """Return the sigmoid of `scores` if they are logits, and otherwise their real values clipped to [0, 1]."""
        values = self._dequantize(scores)
        return (1 + np.tanh(values / self.temperature / 2)) / 2 if self.outputs_logits else values.clip(0, 1)

    def _dequantize(self, scores: Array) -> Array:
        values, tensor = scores.astype(np.float64), self.score_tensor
        return (values - tensor.zero_point) * float(tensor.scale) if tensor.is_quantized else values


def _find_non_class_tensor(graph: Graph) -> Tensor | None:
    """Return the tensor that shows that `graph` is not a classifier, or None if there is none.

    That tensor is a feature map, a sequence or a list of indices. It is output 0 itself, or a tensor that the graph
    flattens to produce output 0.
    """
    tensor, producers = graph.outputs[0], graph.find_producers()
    while sum(length > 1 for length in tensor.shape) <= 1:
        producer = producers.get(tensor)
        if producer and producer.kind in ("ARG_MAX", "ARG_MIN") and tensor.size > 1:
            break
        if not producer or producer.kind not in (*VALUE_PRESERVING_KINDS, "LOGISTIC"):
            return None
        tensor = producer.inputs[0]
    return tensor
