"""Starts an emulator process and exposes its I/O as a pyserial port, so that the host can treat it like a board."""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import serial

from firmware_gen.targets.architectures.base import EmulatorCommand
from firmware_gen.utils.errors import DeviceError

PR_SET_PDEATHSIG = 1
RELAY_CHUNK_BYTES = 2**16
POLL_INTERVAL_SECONDS = 0.01
EXIT_TIMEOUT_SECONDS = 0.2
BOOT_TIMEOUT_SECONDS = 60
LOOPBACK_ADDRESS = "127.0.0.1"

type ReceiveFunction = Callable[[int], bytes]
type SendFunction = Callable[[bytes], None]


@contextmanager
def open_emulator_port(command: EmulatorCommand, timeout: float) -> Iterator[serial.SerialBase]:
    """Run `command` for the duration of the context, and yield a serial port that is connected to the process.

    If a `DeviceError` is raised after the process has exited, it is replaced by an error that gives the process's exit
    status and log.
    """
    program_name = Path(command.arguments[0]).name
    with tempfile.TemporaryFile() as log_file, ExitStack() as stack:
        server, tcp_arguments = None, []
        if command.tcp_arguments:
            server = stack.enter_context(socket.create_server((LOOPBACK_ADDRESS, 0)))
            tcp_arguments = [argument.format(port=server.getsockname()[1]) for argument in command.tcp_arguments]
        process = subprocess.Popen(
            command.arguments + tcp_arguments,
            stdin=subprocess.PIPE,
            stdout=log_file if command.pty_path or server else subprocess.PIPE,
            stderr=log_file,
            env=os.environ | command.environment,
            preexec_fn=_create_parent_death_hook(),
        )
        stack.enter_context(suppress(BrokenPipeError))
        stack.enter_context(process)
        try:
            if command.pty_path:
                port = stack.enter_context(_open_pty_port(process, command.pty_path, timeout))
            elif server:
                port = stack.enter_context(_open_tcp_port(process, server, timeout))
            else:
                port = stack.enter_context(_open_stdio_port(process))
            port.name = program_name
            yield port
        except DeviceError as error:
            with suppress(subprocess.TimeoutExpired):
                exit_status = process.wait(EXIT_TIMEOUT_SECONDS)
                log_file.seek(0)
                log_text = log_file.read().decode(errors="replace")
                raise DeviceError(f"{program_name} stopped with status {exit_status}. {log_text}".strip()) from error
            raise
        finally:
            process.kill()


def _open_pty_port(process: subprocess.Popen[bytes], pty_path: Path, timeout: float) -> serial.SerialBase:
    _wait_until(pty_path.exists, process, timeout)
    return serial.Serial(str(pty_path))


def _open_stdio_port(process: subprocess.Popen[bytes]) -> AbstractContextManager[serial.SerialBase]:
    assert process.stdin and process.stdout
    stdout_descriptor, stdin = process.stdout.fileno(), process.stdin

    def send_chunk(chunk: bytes) -> None:
        stdin.write(chunk)
        stdin.flush()

    return _open_relay_port(process, partial(os.read, stdout_descriptor), send_chunk)


@contextmanager
def _open_tcp_port(
    process: subprocess.Popen[bytes], server: socket.socket, timeout: float
) -> Iterator[serial.SerialBase]:
    _wait_until(lambda: bool(select.select([server], [], [], 0)[0]), process, timeout)
    with (
        _accept_connection(server) as connection,
        _open_relay_port(process, connection.recv, connection.sendall) as port,
    ):
        yield port


@contextmanager
def _open_relay_port(
    process: subprocess.Popen[bytes], receive: ReceiveFunction, send: SendFunction
) -> Iterator[serial.SerialBase]:
    """Yield a port whose bytes are relayed to `send` and from `receive`.

    pyserial can only be a TCP client, so it connects to a loopback socket, and two threads forward the bytes.
    """
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as server:
        port = serial.serial_for_url(f"socket://{LOOPBACK_ADDRESS}:{server.getsockname()[1]}")
        connection = _accept_connection(server)
    to_emulator = threading.Thread(target=_forward_bytes, args=(connection.recv, send, connection), daemon=True)
    to_host = threading.Thread(target=_forward_bytes, args=(receive, connection.sendall, connection), daemon=True)
    with port, connection:
        to_emulator.start()
        to_host.start()
        try:
            yield port
        finally:
            process.kill()
            to_host.join()
            # On Windows, a thread that is blocked on a socket wakes up only when the other end is closed.
            port.close()
            to_emulator.join()


def _accept_connection(server: socket.socket) -> socket.socket:
    connection, _ = server.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _forward_bytes(receive: ReceiveFunction, send: SendFunction, connection: socket.socket) -> None:
    """Forward bytes until either side closes, and then shut down `connection`."""
    with suppress(OSError):
        while chunk := receive(RELAY_CHUNK_BYTES):
            send(chunk)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _wait_until(is_ready: Callable[[], bool], process: subprocess.Popen[bytes], timeout: float) -> None:
    deadline = time.monotonic() + BOOT_TIMEOUT_SECONDS + timeout
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise DeviceError("The emulator did not start.")
        time.sleep(POLL_INTERVAL_SECONDS)


def _create_parent_death_hook() -> Callable[[], object] | None:
    """Return a `preexec_fn` that makes Linux kill the emulator when this process dies, or None on other systems."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
