/* Declarations shared by the source files of the firmware executable that runs on a Raspberry Pi or on the host.
 * The executable either classifies images itself or runs the harness, which is the code that answers the requests of
 * `firmware_gen verify` and `firmware_gen capture`. */
#ifndef EXECUTABLE_H
#define EXECUTABLE_H

#include <stdio.h>

#include "harness_settings.h"
#include HARNESS_CAMERA_HEADER

/* Prints "subject: reason" and exits with status 2. A NULL `reason` selects the message for errno. */
void exit_with_error(const char *subject, const char *reason) __attribute__((noreturn));
void *allocate_or_exit(size_t bytes);

typedef struct {
    MODEL(camera_format) format; /* MODEL() adds the generated API's name prefix. */
    int width, height;
    size_t stride, bytes;
} frame_layout;

/* Parses the values of --raw and --stride. `format` and `stride` may be NULL. */
frame_layout parse_raw_layout(const char *size, const char *format, const char *stride);
/* Reads a PPM or PGM header, and leaves `file` positioned at the first pixel. */
frame_layout read_ppm_header(FILE *file, const char *name);
/* Reads one frame into `frame`. Returns 1, or 0 at the end of the file. */
int read_frame(FILE *file, const char *name, const frame_layout *layout, uint8_t *frame);

/* Both functions print one result line per frame until the end of the input. classify_raw reads standard input. */
void classify_ppm(FILE *file, const char *name, int as_json);
void classify_raw(const frame_layout *layout, int as_json);

/* Registers standard input as the harness's camera, for `firmware_gen capture`. */
void start_stdin_camera(const frame_layout *layout);

/* Each of these runs the harness on one kind of connection. */
void serve_standard_streams(void);
void serve_serial(const char *path);
void serve_tcp(const char *endpoint);

#endif
