"""The host's side of the test harness, which sends inputs to a firmware over a serial link and reads its outputs.

This package implements the protocol, starts emulator processes, and runs the checks of `firmware_gen verify`.
"""

# The default time to wait for one reply, in seconds. It is defined here so that the CLI can import it quickly.
DEFAULT_TIMEOUT = 30.0
