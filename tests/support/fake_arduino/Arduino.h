// A fake of the parts of the Arduino core that the sketches use. The serial port is standard input and output.
#pragma once
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// millis() is constant, except for one jump of 60 seconds after 1,000 bytes have been read. That simulates a host
// that pauses while it sends its first image.
static unsigned long fake_milliseconds, fake_bytes_read;

static struct {
    void begin(long) { setvbuf(stdout, NULL, _IONBF, 0); }
    int available() {
        if (fake_bytes_read == 1000 && !fake_milliseconds) return !(fake_milliseconds = 60000);
        pollfd stdin_poll = {0, POLLIN, 0};
        return poll(&stdin_poll, 1, 1);
    }
    int read() {
        uint8_t byte;
        if (::read(0, &byte, 1) < 1) exit(0);
        fake_bytes_read++;
        return byte;
    }
    void write(const uint8_t *bytes, size_t count) { fwrite(bytes, 1, count, stdout); }
    void print(const char *text) { fputs(text, stdout); }
    void print(unsigned long number) { printf("%lu", number); }
    void println(const char *text) { puts(text); }
} Serial;

inline unsigned long millis() { return fake_milliseconds; }
inline unsigned long micros() {
    static unsigned long now;
    return ++now;
}
// Exits, so that a sketch stops at its first delay instead of looping forever.
inline void delay(int) { exit(0); }
inline void delayMicroseconds(unsigned) {}

// argv[1] is a file of raw camera frames. If that argument is missing, the fake sensor is absent. After the last frame,
// the program rewinds the file if argv[2] is given, and otherwise exits.
static FILE *fake_frames;
static bool fake_frames_repeat;
inline bool fake_i2c_started;
inline void read_fake_frame(void *buffer, size_t bytes) {
    if (fread(buffer, bytes, 1, fake_frames)) return;
    if (!fake_frames_repeat) exit(0);
    rewind(fake_frames);
    read_fake_frame(buffer, bytes);
}

void setup(), loop();
int main(int argc, char **argv) {
    fake_frames = argc > 1 ? fopen(argv[1], "rb") : NULL;
    fake_frames_repeat = argc > 2;
    for (setup();;) loop();
}
