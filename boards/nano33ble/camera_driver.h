// The camera driver for an OV7675 (as in the Tiny Machine Learning Kit) or an OV7670, using the Arduino_OV767X
// library.
#include <Arduino_OV767X.h>

// The library reads a whole frame at once. A 320x240 frame would take 150 KiB and leave no RAM for the model.
#define SENSOR_WIDTH 176
#define SENSOR_HEIGHT 144
#define SENSOR_PIXEL_BYTES 2
#define SENSOR_FORMAT FRAME_FORMAT(RGB565_BIG_ENDIAN)

#ifdef SENSOR_OV7675
#include <Wire.h>

// Release 0.0.2 of the library programs the OV7670's 176x144 window, which is off-center on an OV7675.
// The register values below come from the library's unreleased OV7675 code.
static bool configure_window() {
    enum { I2C_ADDRESS = 0x21, VREF = 0x03, HSTART = 0x17, HSTOP = 0x18, VSTART = 0x19, VSTOP = 0x1a, HREF = 0x32 };
    static const uint8_t REGISTER_VALUES[][2] = {
        {HSTART, 0x1f}, {HSTOP, 0x03}, {HREF, 0x82}, {VSTART, 0x1e}, {VSTOP, 0x2d}, {VREF, 0x00},
    };
    for (const auto &register_value : REGISTER_VALUES) {
        // The library also waits before it writes HREF and VREF.
        delayMicroseconds(10000);
        Wire.beginTransmission(I2C_ADDRESS);
        Wire.write(register_value[0]);
        Wire.write(register_value[1]);
        if (Wire.endTransmission() != 0) return false;
    }
    return true;
}
#else
static bool configure_window() { return true; }
#endif

// The library's maximum frame rate is 5 frames per second.
static bool start_sensor() { return Camera.begin(QCIF, RGB565, 5) && configure_window(); }

static bool read_sensor(uint8_t *frame) {
    Camera.readFrame(frame);
    return true;
}
