// The camera driver for the Nicla Vision and the Portenta Vision Shield, using the Camera library of Arduino's Mbed
// core.
#include <camera.h>

#define SENSOR_WIDTH 320
#define SENSOR_HEIGHT 240

#ifdef SENSOR_GC2145
#include <gc2145.h>
#define SENSOR_PIXEL_BYTES 2
#define SENSOR_FORMAT FRAME_FORMAT(RGB565_BIG_ENDIAN)
#define SENSOR_MODE CAMERA_RGB565
static GC2145 sensor;
#else
#define SENSOR_PIXEL_BYTES 1
#define SENSOR_FORMAT FRAME_FORMAT(GREY)
#define SENSOR_MODE CAMERA_GRAYSCALE
#ifdef SENSOR_HM0360
#include <hm0360.h>
static HM0360 sensor;
#else
#include <himax.h>
static HM01B0 sensor;
#endif
#endif

static Camera camera(sensor);

static bool start_sensor() { return camera.begin(CAMERA_R320x240, SENSOR_MODE, 30); }

static bool read_sensor(uint8_t *frame) {
    FrameBuffer buffer;
    buffer.setBuffer(frame);
    return camera.grabFrame(buffer, 3000) == 0;
}
