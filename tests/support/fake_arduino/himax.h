// A fake of Arduino's driver for the Himax HM01B0 camera sensor.
#include "camera.h"

struct HM01B0 : ImageSensor {
    HM01B0() : ImageSensor{/*is_monochrome=*/true} {}
};
