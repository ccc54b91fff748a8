/* Reads camera frames from PPM and PGM files, and from raw streams such as the output of rpicam-vid. */
#include <ctype.h>
#include <string.h>

#include "executable.h"

#define MAX_FRAME_BYTES (1 << 30)
/* A Raspberry Pi 5 pads each row of YUV 4:2:0 to a multiple of this many bytes. Earlier Pis use a multiple of 64. */
#define PI_ROW_ALIGNMENT 128

typedef struct {
    const char *name;
    MODEL(camera_format) format;
    int pixel_bytes, is_yuv;
} frame_format;

static const frame_format formats[] = {
    {"rgb888", MODEL_MACRO(CAMERA_RGB888), 3, 0}, {"grey", MODEL_MACRO(CAMERA_GREY), 1, 0},
    {"rgb565", MODEL_MACRO(CAMERA_RGB565), 2, 0}, {"rgb565be", MODEL_MACRO(CAMERA_RGB565_BIG_ENDIAN), 2, 0},
    {"yuyv", MODEL_MACRO(CAMERA_YUYV), 2, 1},     {"uyvy", MODEL_MACRO(CAMERA_UYVY), 2, 1},
    {"yuv420", MODEL_MACRO(CAMERA_YUV420), 1, 1}};

/* Validates the dimensions and returns the layout. A `stride` of 0 means that rows are not padded. */
static frame_layout make_layout(const char *name, const frame_format *format, int width, int height, int stride) {
    const int planar = format->format == MODEL_MACRO(CAMERA_YUV420), max_size = MODEL_MACRO(CAMERA_LONGEST_SIDE);
    if (width < 1 || height < 1 || width > max_size || height > max_size)
        exit_with_error(name, "the frame's width and height must be from 1 to 16384");
    if (!stride) stride = width * format->pixel_bytes;
    if (stride < width * format->pixel_bytes) exit_with_error(name, "the stride is less than the size of a row");
    if (format->is_yuv && width % 2) exit_with_error(name, "YUV frames need an even width");
    if (planar && (height % 2 || stride % 2))
        exit_with_error(name, "yuv420 needs an even height and stride");
    const uint64_t bytes = (uint64_t)stride * (uint64_t)(planar ? height / 2 * 3 : height);
    if (bytes > MAX_FRAME_BYTES) exit_with_error(name, "a frame can be at most 1 GiB");
    return (frame_layout){format->format, width, height, (size_t)stride, (size_t)bytes};
}

frame_layout parse_raw_layout(const char *size, const char *format_name, const char *stride_text) {
    int width, height, stride = 0;
    char trailing;
    const frame_format *format = formats;
    if (sscanf(size, "%6dx%6d%c", &width, &height, &trailing) != 2)
        exit_with_error(size, "expected a size such as 320x240");
    if (stride_text && (sscanf(stride_text, "%9d%c", &stride, &trailing) != 1 || stride < 1))
        exit_with_error(stride_text, "expected a stride in bytes");
    while (format_name && strcmp(format->name, format_name))
        if (++format == formats + sizeof formats / sizeof *formats)
            exit_with_error(format_name, "unknown format; see --help");
    const frame_layout layout = make_layout(size, format, width, height, stride);
    if (layout.format == MODEL_MACRO(CAMERA_YUV420) && !stride && width % PI_ROW_ALIGNMENT)
        fprintf(stderr, "Assuming rows of %d bytes. rpicam-vid pads them to a multiple of 64 bytes, "
                        "or of 128 on a Pi 5: pass the padded size as --stride.\n", width);
    return layout;
}

/* Reads a decimal number and the one whitespace character after it. Returns -1 if there is no number. */
static int read_header_number(FILE *file) {
    int character, number = -1;
    for (int in_comment = 0; (character = getc(file)) != EOF && (in_comment || character == '#' || isspace(character));)
        in_comment = character == '#' || (in_comment && character != '\n' && character != '\r');
    for (; isdigit(character) && number < 1000000; character = getc(file))
        number = (number < 0 ? 0 : 10 * number) + character - '0';
    return isspace(character) ? number : -1;
}

frame_layout read_ppm_header(FILE *file, const char *name) {
    const int magic_digit = getc(file) == 'P' ? getc(file) : 0;
    if (magic_digit != '5' && magic_digit != '6') exit_with_error(name, "not a binary PPM (P6) or PGM (P5) file");
    const int width = read_header_number(file), height = read_header_number(file);
    if (read_header_number(file) != 255)
        exit_with_error(name, "the header is malformed, or its maximum value is not 255");
    return make_layout(name, &formats[magic_digit == '5'], width, height, 0);
}

int read_frame(FILE *file, const char *name, const frame_layout *layout, uint8_t *frame) {
    const size_t count = fread(frame, 1, layout->bytes, file);
    if (ferror(file)) exit_with_error(name, NULL);
    if (count && count < layout->bytes) exit_with_error(name, "the frame is truncated");
    return count > 0;
}
