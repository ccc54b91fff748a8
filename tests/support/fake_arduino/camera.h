// A test double for the Camera library in Arduino's Mbed core. Frames are read from the file `fake_frames`, which the
// fake Arduino.h opens.
#pragma once
#include <Arduino.h>

enum { CAMERA_GRAYSCALE, CAMERA_RGB565 = 2 };
enum { CAMERA_R320x240 = 1 };

struct ImageSensor {
    bool is_monochrome;
};

struct FrameBuffer {
    uint8_t *bytes;
    void setBuffer(uint8_t *buffer) { bytes = buffer; }
};

struct Camera {
    ImageSensor &sensor;
    int format;
    Camera(ImageSensor &image_sensor) : sensor(image_sensor) {}
    bool begin(int32_t resolution, int32_t pixel_format, int32_t) {
        format = pixel_format;
        return fake_frames && resolution == CAMERA_R320x240 && !(sensor.is_monochrome && format == CAMERA_RGB565);
    }
    int grabFrame(FrameBuffer &buffer, uint32_t) {
        if ((uintptr_t)buffer.bytes % 32) return -1;
        read_fake_frame(buffer.bytes, 320 * 240 * (format == CAMERA_RGB565 ? 2 : 1));
        return 0;
    }
};
