// Runs the harness, which serves the requests of `firmware_gen verify` on the board's serial port.
#include "serial_port.h"

void setup() { start_harness(); }

void loop() { serve_harness(); }
