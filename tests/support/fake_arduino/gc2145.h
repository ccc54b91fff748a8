// A fake of Arduino's driver for the GC2145 color image sensor.
#include "camera.h"

struct GC2145 : ImageSensor {
    GC2145() : ImageSensor{/*is_monochrome=*/false} {}
};
