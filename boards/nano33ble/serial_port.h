// Connects the harness, which serves the host's inference requests, to an Arduino's `Serial`. It implements the
// port_* functions of port.h. Include it from exactly one file of a sketch.
// Do not rename these functions: users keep copies of this file, and newly generated sketches must work with them.
#include <Arduino.h>

#include "harness_settings.h"
#include "port.h"

static bool has_replied;
static unsigned long last_reply_milliseconds;

void port_write(const uint8_t *bytes, size_t count) {
    if (count) Serial.write(bytes, count);
    has_replied = true;
    last_reply_milliseconds = millis();
}
// Mbed has its own port_write, so on Mbed port.h renames this one with a macro. Undefine that macro, so that the sketch
// can include <mbed.h>.
#undef port_write

uint64_t port_clock(void) {
    static uint64_t microseconds;
    return microseconds += (uint32_t)(micros() - (uint32_t)microseconds);
}

uint32_t port_clock_rate(void) { return 1000000; }

// 0 means that stack usage is not measured.
uint32_t port_stack_used(void) { return 0; }

static inline void start_harness() { Serial.begin(HARNESS_BAUD); }

static inline void serve_harness() {
    while (Serial.available()) {
        const uint8_t byte = (uint8_t)Serial.read();
        harness_receive(&byte, 1);
    }
}

// Returns whether the harness has replied to a host request in the last `milliseconds`.
static inline bool host_spoke_within(unsigned long milliseconds) {
    return has_replied = has_replied && millis() - last_reply_milliseconds < milliseconds;
}
