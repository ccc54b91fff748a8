"""Runs a firmware built for the host behind a pseudo-terminal, with hooks for fault injection."""

import os
import select
import subprocess
import threading
import tty
from contextlib import contextmanager


@contextmanager
def open_pty():
    """Yield the master descriptor and the slave's path of a new pseudo-terminal in raw mode."""
    master, slave = _create_raw_pty()
    try:
        yield master, os.ttyname(slave)
    finally:
        os.close(master)
        os.close(slave)


def inject_once_after(byte_count, action):
    """Return an `inject_fault` hook that calls `action(serial_port)` once, after `byte_count` transferred bytes."""
    pending_actions = [action]

    def inject_fault(serial_port, chunk):
        if serial_port.transferred_bytes > byte_count and pending_actions:
            pending_actions.pop()(serial_port)
        return chunk

    return inject_fault


class FakeSerialPort:
    """A context manager that runs `firmware` on one pseudo-terminal, and relays its bytes to and from a second one.

    The path `port` becomes a symbolic link to the second pseudo-terminal, like the entries of /dev/serial/by-id.
    Every chunk, in both directions, is replaced with `inject_fault(self, chunk)`.
    """

    def __init__(self, firmware, port, inject_fault=lambda _serial_port, chunk: chunk):
        self.firmware, self.port, self.inject_fault = firmware, port, inject_fault
        self.transferred_bytes = self.reset_count = 0
        self._stop_event, self._relay_thread = threading.Event(), threading.Thread(target=self._relay_bytes)

    def __enter__(self):
        self._board_master, self._board_slave = _create_raw_pty()
        self.plug_in()
        self._start_firmware()
        self._relay_thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._relay_thread.join()
        self._stop_firmware()
        for descriptor in (self._board_master, self._board_slave, *self._host_pty):
            os.close(descriptor)
        self.port.unlink(missing_ok=True)

    def plug_in(self):
        self._host_pty = _create_raw_pty()
        self.port.symlink_to(os.ttyname(self._host_pty[1]))

    def unplug(self):
        self.port.unlink()
        for descriptor in self._host_pty:
            os.close(descriptor)
        self._host_pty = ()

    def reset_board(self):
        self.reset_count += 1
        self._stop_firmware()
        self._start_firmware()

    def _start_firmware(self):
        self._process = subprocess.Popen([self.firmware.binary, "--serial", os.ttyname(self._board_slave)])
        os.write(self._host_pty[0], b"boot message\r\n\0\xff")

    def _stop_firmware(self):
        self._process.kill()
        self._process.wait()

    def _relay_bytes(self):
        while not self._stop_event.is_set():
            readable, _, _ = select.select([self._board_master, *self._host_pty[:1]], [], [], 0.05)
            if not readable:
                continue
            is_from_board, chunk = readable[0] == self._board_master, os.read(readable[0], 4096)
            self.transferred_bytes += len(chunk)
            chunk = self.inject_fault(self, chunk)
            if self._host_pty:
                os.write(self._host_pty[0] if is_from_board else self._board_master, chunk)


def _create_raw_pty():
    master, slave = os.openpty()
    tty.setraw(slave)
    return master, slave
