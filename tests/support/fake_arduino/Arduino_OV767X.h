// A fake of Arduino_OV767X 0.0.2, the release that `arduino-cli lib install` installs.
// In that release, `begin` has no parameter that selects the sensor model.
#include <Arduino.h>

enum { RGB565 = 2 };
enum { QCIF = 3 };

static struct {
    int begin(int resolution, int format, int fps) {
        fake_i2c_started = fake_frames && resolution == QCIF && format == RGB565 && (fps == 1 || fps == 5);
        return fake_i2c_started;
    }
    void readFrame(void *buffer) { read_fake_frame(buffer, 176 * 144 * 2); }
} Camera;
