// A fake of Arduino's driver for the Himax HM0360 camera sensor.
#include "camera.h"

struct HM0360 : ImageSensor {
    HM0360() : ImageSensor{/*is_monochrome=*/true} {}
};
