"""`Device`: runs inferences on a real or emulated board over a `Link` (the serial request/reply protocol)."""

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from firmware_gen.backends import get_backend_by_protocol_id
from firmware_gen.harness.link import (
    MAX_ATTEMPTS,
    PROTOCOL_MISMATCH_MESSAGE,
    FrameType,
    Handshake,
    Link,
    ProtocolResetError,
)
from firmware_gen.model.model import Model
from firmware_gen.tasks.classification.postprocessing import ClassPrediction
from firmware_gen.utils.errors import DeviceError, WrongFirmwareError

# The fixed fields of a RESULT reply for each protocol version. Version 1 is used by firmware from early releases (file
# format 1). Its reply has no probability and no in-distribution flag. Version 3 adds the accepted flag, and is used
# for a model with per-class thresholds.
RESULT_HEADERS = {1: struct.Struct("<QIII"), 2: struct.Struct("<QIIIii"), 3: struct.Struct("<QIIIiii")}
# The flags of an INPUT request: the data is uint8 pixels; record each layer's ticks; record each layer's CRC-32.
FLAG_PIXELS, FLAG_PROFILE, FLAG_CHECKSUMS = 1, 2, 4


@dataclass(frozen=True)
class InferenceResult:
    # The concatenated bytes of all output tensors.
    output: bytes
    prediction: ClassPrediction
    # The inference time in ticks of the device's clock, excluding the data transfer.
    ticks: int
    # The stack's high-water mark, or 0 if the board does not measure it.
    stack_bytes: int


class Device:
    def __init__(
        self, link: Link, model: Model, description: str, in_renode: bool = False, untimed_reason: str | None = None
    ) -> None:
        """Perform the handshake, which checks that the device runs `model`.

        `in_renode` means that the device is the Renode emulator. If the device is an emulator that cannot count
        instructions, `untimed_reason` says why.
        """
        self.link, self.model, self.description, self.untimed_reason = link, model, description, untimed_reason
        self.restart_count = 0
        self._perform_handshake()
        self.counts_instructions = in_renode or not self.clock_rate
        self.emulated = self.counts_instructions or untimed_reason is not None

    @property
    def time_unit(self) -> str:
        if self.untimed_reason:
            return "microseconds of the emulator's own time"
        return "instructions" if self.counts_instructions else "microseconds"

    def convert_ticks(self, ticks: int) -> float:
        """Return `ticks` of the device's clock in `time_unit`."""
        return ticks if self.counts_instructions else ticks * 1e6 / self.clock_rate

    def infer(self, content: bytes, as_pixels: bool = False) -> InferenceResult:
        """Run the model on `content`, which holds uint8 pixels if `as_pixels` is set and the input tensor if not."""
        if as_pixels and self.protocol_version == 1:
            # Version 1 firmware supports only the default normalization, so the host converts the pixels.
            pixel_input = self.model.require_pixel_input()
            pixels = np.frombuffer(content, np.uint8).reshape(pixel_input.spec.shape)
            content, as_pixels = pixel_input.encode(pixels).tobytes(), False
        return self._retry_after_reset(lambda: self._run_inference(content, FLAG_PIXELS if as_pixels else 0))

    def profile_layers(self, content: bytes, layer_count: int) -> list[int]:
        """Run the model on the input tensor `content`, and return the clock ticks of each layer."""
        return self._retry_after_reset(lambda: self._collect_layer_stats(content, FLAG_PROFILE, layer_count))

    def read_layer_checksums(self, content: bytes, layer_count: int) -> list[int]:
        """Run the model on the input tensor `content`, and return the CRC-32 of each layer's output."""
        return self._retry_after_reset(lambda: self._collect_layer_stats(content, FLAG_CHECKSUMS, layer_count))

    def read_label(self, class_index: int) -> str:
        """Return the class name that the firmware stores, or an empty string if it has none."""
        return self._request_by_index(FrameType.LABEL, class_index).decode(errors="replace")

    def _perform_handshake(self) -> None:
        handshake = Handshake.request(self.link)
        if handshake.protocol_version not in RESULT_HEADERS:
            raise WrongFirmwareError(PROTOCOL_MISMATCH_MESSAGE)
        self.protocol_version, self.payload_bytes, self.clock_rate, engine_id, digest = handshake
        self.engine = get_backend_by_protocol_id(engine_id).name
        if digest != self.model.digest:
            raise WrongFirmwareError(
                f"The board runs another model: its SHA-256 starts with {digest.hex()[:12]}, but this firmware's "
                f"starts with {self.model.digest.hex()[:12]}. Flash this firmware."
            )
        if self.model.thresholds and self.protocol_version < 3:
            raise WrongFirmwareError(
                "The board's firmware is from an earlier release, which ignores the model's thresholds. "
                "Generate the firmware again."
            )

    def _retry_after_reset[Result](self, operation: Callable[[], Result]) -> Result:
        for _ in range(MAX_ATTEMPTS):
            try:
                return operation()
            except ProtocolResetError:
                self.restart_count += 1
                self._perform_handshake()
        raise DeviceError(
            f"Inference failed after {MAX_ATTEMPTS} attempts: the device lost its protocol state each time. "
            "Check for a hard fault, a watchdog reset or a brown-out."
        )

    def _run_inference(self, content: bytes, flags: int) -> InferenceResult:
        for offset in range(0, len(content), self.payload_bytes):
            payload = content[offset : offset + self.payload_bytes]
            self.link.request(FrameType.INPUT, struct.pack("<BI", flags, offset) + payload)
        output, header = b"", RESULT_HEADERS[self.protocol_version]
        while len(output) < self.model.output_bytes:
            reply_bytes = header.size + min(self.payload_bytes, self.model.output_bytes - len(output))
            reply = self._request_by_index(FrameType.RESULT, len(output), reply_bytes)
            ticks, input_crc, stack_bytes, *prediction_fields = header.unpack_from(reply)
            if input_crc != zlib.crc32(content) or len(reply) == header.size:
                raise ProtocolResetError
            output += reply[header.size :]
        return InferenceResult(output, self._decode_prediction(output, prediction_fields), ticks, stack_bytes)

    def _decode_prediction(self, output: bytes, fields: list[int]) -> ClassPrediction:
        """Return the prediction in the `fields` of a RESULT reply, in which a negative value means "not available"."""
        if not self.model.postprocessor.is_classifier:
            # Ignore `fields`: firmware from an earlier release reports a class even if the model is not a classifier.
            return self.model.postprocess(output)
        if self.protocol_version == 1:
            return replace(self.model.postprocess(output), index=fields[0])
        class_index, probability, in_distribution = fields[:3]
        return ClassPrediction(
            class_index,
            None if probability < 0 else probability,
            None if in_distribution < 0 else bool(in_distribution),
            is_accepted=bool(fields[3] if self.protocol_version >= 3 else in_distribution),
        )

    def _collect_layer_stats(self, content: bytes, flags: int, layer_count: int) -> list[int]:
        self._run_inference(content, flags)
        stats: list[int] = []
        while len(stats) < layer_count and (reply := self._request_by_index(FrameType.LAYERS, len(stats))):
            stats += struct.unpack(f"<{len(reply) // 4}I", reply)
        if len(stats) != layer_count:
            raise WrongFirmwareError(
                f"The board runs another build of this model: it reports {len(stats)} layers, not {layer_count}. "
                "Flash this firmware."
            )
        return stats

    def _request_by_index(self, frame_type: FrameType, index: int, expected_reply_bytes: int = 0) -> bytes:
        """Send a request whose body is one 32-bit index or offset, and return the reply's body."""
        return self.link.request(frame_type, index.to_bytes(4, "little"), expected_reply_bytes)
