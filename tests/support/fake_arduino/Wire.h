// A fake of the Arduino core's I2C library. It logs each transmission to standard error, in hexadecimal.
#pragma once
#include <Arduino.h>

static struct {
    void beginTransmission(uint8_t address) { fprintf(stderr, "%02x", address); }
    size_t write(uint8_t byte) { return fprintf(stderr, " %02x", byte) > 0; }
    // Returns 2 (address not acknowledged) until the fake camera library has started I2C.
    uint8_t endTransmission() {
        fputc('\n', stderr);
        return fake_i2c_started ? 0 : 2;
    }
} Wire;
