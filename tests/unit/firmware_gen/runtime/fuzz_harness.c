/* A fuzz target for harness.c, the device's side of the serial test protocol. It runs under libFuzzer if LIBFUZZER is
 * defined, and otherwise on seeded random data.
 *
 * A fuzz input is a sequence of records: a mode byte, a length byte and the content. The mode selects whether the
 * content is sent raw or in a valid frame, because random bytes would never pass the CRC. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.c"

enum {
    /* Add the CRC and the COBS encoding. */
    MODE_FRAMED = 1,
    /* Scale the length byte to MAX_CONTENT_BYTES. Otherwise the content is shorter than 16 bytes. */
    MODE_LONG = 2,
    /* Force a plausible frame type. For a request that carries model input, also force the expected offset. */
    MODE_VALID_HEADER = 4,
    /* With MODE_VALID_HEADER: clip an input request at the end of the image, and give any other request a small
     * index or offset. */
    MODE_IN_RANGE = 8,
};
enum { MAX_CONTENT_BYTES = 2 * FRAME_BYTES };

/* Indexed by frame type. */
static unsigned long reply_counts[REPLY_FLAG];
static size_t bytes_since_delimiter;

/* Counts the replies by type, and aborts if one is longer than an encoded frame can be. */
void port_write(const uint8_t *bytes, size_t count) {
    for (; count; count--, bytes++) {
        if (bytes_since_delimiter == 1) reply_counts[*bytes & ~REPLY_FLAG]++;
        bytes_since_delimiter = *bytes ? bytes_since_delimiter + 1 : 0;
        if (bytes_since_delimiter > FRAME_BYTES + FRAME_BYTES / 254 + 2) abort();
    }
}

uint64_t port_clock(void) { return 0; }
uint32_t port_clock_rate(void) { return 1; }
uint32_t port_stack_used(void) { return 0; }

/* Appends the CRC to `content`, and passes the COBS-encoded frame to the harness. */
static void inject_frame(uint8_t *content, size_t length) {
    static const uint8_t delimiter = 0;
    const uint8_t *end = write_le32(content + length, update_crc32(0, content, length));
    harness_receive(&delimiter, 1);
    while (content <= end) {
        uint8_t code = 1;
        while (code < 255 && content + code - 1 < end && content[code - 1]) code++;
        harness_receive(&code, 1);
        harness_receive(content, code - 1u);
        content += code - (code == 255);
    }
    harness_receive(&delimiter, 1);
}

/* Returns a camera image that is slightly larger than the payload of one protocol frame. */
static const uint8_t *grab_black_frame(void) {
    static const uint8_t pixels[HARNESS_PAYLOAD_BYTES + 5];
    return pixels;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const harness_camera fake_camera = {
        0, 1, 1, HARNESS_PAYLOAD_BYTES + 5, HARNESS_PAYLOAD_BYTES + 5, grab_black_frame};
    harness_use_camera(&fake_camera);
    while (size > 2) {
        uint8_t content[MAX_CONTENT_BYTES + CRC_BYTES] = {0}, *const request_body = content + HEADER_BYTES;
        const uint8_t mode = data[0];
        size_t length = mode & MODE_LONG ? (size_t)data[1] * MAX_CONTENT_BYTES / 255 : data[1] % 16u;
        const size_t available_length = length < size - 2 ? length : size - 2;
        memcpy(content, data + 2, available_length);
        data += 2 + available_length, size -= 2 + available_length;
        if (mode & MODE_VALID_HEADER) {
            content[0] %= TYPE_PIXELS + 2;
            if (content[0] == TYPE_INPUT) {
                const uint32_t offset = inference.received_bytes % HARNESS_INPUT_BYTES;
                write_le32(request_body + 1, offset);
                if (offset) request_body[0] = (uint8_t)((request_body[0] & ~FLAG_PIXELS) | inference.is_pixels);
                /* A random length would rarely end exactly at the end of the image. */
                const size_t max_length = HEADER_BYTES + INPUT_PREFIX_BYTES + HARNESS_INPUT_BYTES - offset;
                if (mode & MODE_IN_RANGE && length > max_length) length = max_length;
            } else if (mode & MODE_IN_RANGE) write_le32(request_body, request_body[0] % 8u);
        }
        if (mode & MODE_FRAMED) inject_frame(content, length);
        else harness_receive(content, length);
    }
    return 0;
}

#ifndef LIBFUZZER
/* Usage: fuzzer SEED ROUND_COUNT. Prints the number of replies of each request type. */
int main(int argument_count, char **arguments) {
    uint8_t data[4096];
    if (argument_count != 3) return 2;
    srand((unsigned)atoi(arguments[1]));
    for (int remaining_rounds = atoi(arguments[2]); remaining_rounds; remaining_rounds--) {
        /* One byte in eight is 0 or 255, which are the boundary values of COBS. */
        for (size_t index = 0; index < sizeof data; index++)
            data[index] = (uint8_t)(rand() % 8 ? rand() : 255 * (rand() % 2));
        LLVMFuzzerTestOneInput(data, sizeof data);
    }
    for (int type = TYPE_HELLO; type <= TYPE_PIXELS; type++) printf("%lu ", reply_counts[type]);
    return 0;
}
#endif
