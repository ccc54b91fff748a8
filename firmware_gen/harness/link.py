"""A stop-and-wait request protocol for a serial link that may drop, corrupt or duplicate bytes.

This is the host's side. The device's side is the harness, in runtime/harness/harness.c.
"""

import random
import struct
import time
import zlib
from enum import IntEnum
from typing import NamedTuple, Self

import serial
from cobs import cobs

from firmware_gen.utils.errors import DeviceError, WrongFirmwareError

# The frame type and the sequence number.
HEADER = struct.Struct("<BH")
# Set in the type byte of every reply.
REPLY_FLAG = 0x80
HELLO_REPLY = struct.Struct("<IIII32s")
PROTOCOL_MISMATCH_MESSAGE = "The device uses another version of the harness protocol. Generate and flash it again."
# The number of attempts at an inference or a frame capture, if the device keeps losing its protocol state.
MAX_ATTEMPTS = 5

# A request is retransmitted after twice its expected round-trip time plus a margin. Each retry doubles the margin.
MIN_MARGIN_SECONDS, MAX_MARGIN_SECONDS = 0.25, 2.0
# The initial margin for a request whose round-trip time has not been measured yet.
UNMEASURED_MARGIN_SECONDS = 1.0
# The margin after a corrupt frame. Only the margin shrinks, and the host still waits twice the round-trip time: the
# corrupt frame may be a duplicate, while the device is processing the intact request.
CORRUPTION_MARGIN_SECONDS = 0.005
POLL_INTERVAL_SECONDS = 0.005
REOPEN_DELAY_SECONDS = 0.2
# Round-trip times are recorded by frame type and by this many leading bytes of the request's body. Those bytes, the
# flags and the offset, determine the device's processing time.
REQUEST_KEY_BYTES = 5
# Eight data bits, a start bit and a stop bit.
UART_BITS_PER_BYTE = 10
# Bounds the receive buffer if no frame delimiter arrives.
MAX_FRAME_BYTES = 2**17
# A frame's minimum overhead, excluding its leading delimiter: a COBS code byte, header, CRC and trailing delimiter.
FRAME_OVERHEAD_BYTES = 1 + HEADER.size + 4 + 1


class FrameType(IntEnum):
    HELLO = 1
    INPUT = 2
    RESULT = 3
    LAYERS = 4
    LABEL = 5
    CAPTURE = 6
    PIXELS = 7
    NAK = 0x7F


class ErrorCode(IntEnum):
    """The one-byte body of a NAK frame."""

    CORRUPT_FRAME = 1
    INVALID_REQUEST = 2
    OUT_OF_ORDER = 3
    ENGINE_FAILED = 4
    NO_CAMERA = 5
    CAMERA_FAILED = 6


NAK_MESSAGES: dict[int, str] = {
    ErrorCode.INVALID_REQUEST: "The device rejected a request as invalid. Generate and flash its firmware again.",
    # The engine is the firmware's inference code.
    ErrorCode.ENGINE_FAILED: (
        "The engine on the board failed. With TFLM, its arena is too small or it does not support an operator."
    ),
    ErrorCode.NO_CAMERA: (
        "The board's firmware has no camera. Flash it with --camera or, on a Raspberry Pi, start it with --raw."
    ),
    ErrorCode.CAMERA_FAILED: (
        "The board's camera returned no frame. Check its cable, and that --camera named the connected sensor."
    ),
}


class ProtocolResetError(Exception):
    """The device no longer has the state of the transfer that is in progress, for example after a reset."""


class Handshake(NamedTuple):
    """The body of the device's reply to a HELLO request."""

    protocol_version: int
    max_payload_bytes: int
    # Ticks per second, or 0 if the device's clock counts instructions.
    clock_rate: int
    # The firmware's inference runtime: 0 for generated C code, and 1 for TFLM.
    engine_id: int
    model_sha256: bytes

    @classmethod
    def request(cls, link: Link) -> Self:
        reply = link.request(FrameType.HELLO)
        if len(reply) != HELLO_REPLY.size:
            raise WrongFirmwareError(PROTOCOL_MISMATCH_MESSAGE)
        return cls(*HELLO_REPLY.unpack(reply))


def encode_frame(content: bytes) -> bytes:
    """Return `content` and its CRC-32, COBS-encoded between zero delimiters."""
    return b"\0" + bytes(cobs.encode(content + zlib.crc32(content).to_bytes(4, "little"))) + b"\0"


def decode_frame(encoded: bytes) -> bytes | None:
    """Return the content of the frame `encoded`, or None if the frame is corrupt. `encoded` excludes the delimiters."""
    try:
        frame = bytes(cobs.decode(encoded))
    except cobs.DecodeError:
        return None
    content = frame[:-4]
    return content if len(content) >= HEADER.size and zlib.crc32(content).to_bytes(4, "little") == frame[-4:] else None


class Link:
    """Sends one request at a time, so the device never has to buffer more than one frame."""

    def __init__(self, port: serial.SerialBase, timeout: float, can_reopen: bool = False) -> None:
        """`timeout` is in seconds per request. Set `can_reopen` for a port that reappears after a reset, as on USB."""
        self.port, self.timeout, self.can_reopen = port, timeout, can_reopen
        self.port.timeout, self.port.write_timeout = POLL_INTERVAL_SECONDS, timeout
        self.retry_count = self.transferred_bytes = 0
        # Starts at a random value, so that a stale reply to an earlier process is not accepted.
        self._sequence_number = random.randrange(2**16)
        self._receive_buffer, self._expected_reply_bytes = b"", 0
        self._has_received_reply = self._has_received_bytes = False
        self._min_round_trip_seconds: dict[tuple[FrameType, bytes], float] = {}

    def request(self, frame_type: FrameType, body: bytes = b"", expected_reply_bytes: int = 0) -> bytes:
        """Send a request, retransmit it until the device replies or `timeout` expires, and return the reply's body.

        `expected_reply_bytes` is the size of the reply's body, if known. It lets the reply be read in bulk rather than
        byte by byte. A reply of another size is still received; a shorter one takes POLL_INTERVAL_SECONDS longer.
        """
        self._sequence_number, self._expected_reply_bytes = (self._sequence_number + 1) % 2**16, expected_reply_bytes
        frame = encode_frame(HEADER.pack(frame_type, self._sequence_number) + body)
        key = frame_type, body[:REQUEST_KEY_BYTES]
        start_time, port_error = time.monotonic(), None
        transmission_seconds = (len(frame) + expected_reply_bytes) * UART_BITS_PER_BYTE / self.port.baudrate
        round_trip_seconds = self._min_round_trip_seconds.get(key, transmission_seconds)
        is_predictable = key in self._min_round_trip_seconds or frame_type == FrameType.HELLO
        margin_seconds = MIN_MARGIN_SECONDS if is_predictable else UNMEASURED_MARGIN_SECONDS
        while time.monotonic() < start_time + self.timeout:
            try:
                reply, port_error = self._exchange(frame, frame_type, 2 * round_trip_seconds, margin_seconds), None
            except serial.SerialTimeoutException:
                break
            except (serial.SerialException, OSError) as error:
                reply, port_error = None, error
                if not self.can_reopen:
                    break
                self.port.close()
                time.sleep(REOPEN_DELAY_SECONDS)
            if reply is not None:
                elapsed = time.monotonic() - start_time
                self._min_round_trip_seconds[key] = min(elapsed, self._min_round_trip_seconds.get(key, elapsed))
                return reply
            self.retry_count += 1
            margin_seconds = min(2 * margin_seconds, MAX_MARGIN_SECONDS)
        if port_error:
            raise DeviceError(
                f"The connection to {self.port.name} failed ({port_error}). Was the board unplugged?"
            ) from port_error
        raise DeviceError(f"No reply from {self.port.name} within {self.timeout:g} s. {self._explain_timeout()}")

    def _exchange(
        self, frame: bytes, frame_type: FrameType, wait_seconds: float, margin_seconds: float
    ) -> bytes | None:
        """Transmit `frame` once. Return the reply's body, or None if the request must be retransmitted."""
        if not self.port.is_open:
            self.port.open()
        self.port.write(frame)
        self.transferred_bytes += len(frame)
        expected_time = time.monotonic() + wait_seconds
        # Another thread cancels the request by setting `timeout` to 0.
        while time.monotonic() < expected_time + margin_seconds and self.timeout:
            if not (encoded := self._poll_frame()):
                continue
            if (content := decode_frame(encoded)) is None:
                # Before the first reply, invalid data may be a boot message. Later, it is most likely a corrupt reply.
                if self._has_received_reply:
                    margin_seconds = CORRUPTION_MARGIN_SECONDS
                continue
            (reply_type, sequence_number), body = HEADER.unpack_from(content), content[HEADER.size :]
            is_nak = reply_type == FrameType.NAK | REPLY_FLAG
            if is_nak and body == bytes([ErrorCode.CORRUPT_FRAME]):
                margin_seconds = CORRUPTION_MARGIN_SECONDS
            elif sequence_number == self._sequence_number and (is_nak or reply_type == frame_type | REPLY_FLAG):
                self._has_received_reply = True
                if is_nak:
                    raise _convert_nak_to_error(body)
                return body
        return None

    def _poll_frame(self) -> bytes:
        """Return the next encoded frame, or empty bytes if no complete frame has arrived."""
        if b"\0" not in self._receive_buffer:
            missing_bytes = FRAME_OVERHEAD_BYTES + self._expected_reply_bytes - len(self._receive_buffer)
            received = self.port.read(max(1, missing_bytes))
            self.transferred_bytes += len(received)
            self._receive_buffer = self._receive_buffer[-MAX_FRAME_BYTES:] + received
            self._has_received_bytes |= bool(received)
        encoded, delimiter, remainder = self._receive_buffer.partition(b"\0")
        if not delimiter:
            return b""
        self._receive_buffer = remainder
        return encoded

    def _explain_timeout(self) -> str:
        if self._has_received_reply:
            return "The board replied earlier: it has hung or lost power, or this request needs a longer --timeout."
        if self._has_received_bytes:
            return (
                f"Bytes were received, but no valid frame: check that the board runs at {self.port.baudrate} baud "
                "and that this firmware is flashed."
            )
        return "No bytes were received: check the port, the power, the wiring (TX to RX), and that the firmware runs."


def _convert_nak_to_error(body: bytes) -> Exception:
    error_code = body[0] if len(body) == 1 else ErrorCode.INVALID_REQUEST
    if error_code == ErrorCode.OUT_OF_ORDER:
        return ProtocolResetError()
    return DeviceError(NAK_MESSAGES.get(error_code, NAK_MESSAGES[ErrorCode.INVALID_REQUEST]))
