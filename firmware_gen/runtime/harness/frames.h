/* Framing for the serial link to the host. A CRC-32 is appended to each frame's content. The result is encoded with
 * consistent overhead byte stuffing (COBS), and delimited by zero bytes. */
#ifndef FRAMES_H
#define FRAMES_H

#include "harness_settings.h"
#include "port.h"

#define CRC_BYTES 4
/* The largest payload, plus space for the frame header, a request's fixed fields and the CRC. */
#define FRAME_BYTES (HARNESS_PAYLOAD_BYTES + 40)

enum { FRAME_INCOMPLETE = -1, FRAME_CORRUPT = -2 };

/* Holds a decoded request. The reply is then built in the same buffer. */
static uint8_t frame[FRAME_BYTES];

static uint32_t read_le32(const uint8_t *source) {
    return (uint32_t)source[0] | (uint32_t)source[1] << 8 | (uint32_t)source[2] << 16 | (uint32_t)source[3] << 24;
}

/* Returns the address after the four bytes written. */
static uint8_t *write_le32(uint8_t *destination, uint32_t value) {
    for (int index = 0; index < 4; index++) *destination++ = (uint8_t)(value >> 8 * index);
    return destination;
}

/* Extends `crc` with `count` bytes. The result equals zlib's crc32(). */
static uint32_t update_crc32(uint32_t crc, const uint8_t *bytes, size_t count) {
    static const uint32_t nibble_table[16] = {
        0x00000000, 0x1db71064, 0x3b6e20c8, 0x26d930ac, 0x76dc4190, 0x6b6b51f4, 0x4db26158, 0x5005713c,
        0xedb88320, 0xf00f9344, 0xd6d6a3e8, 0xcb61b38c, 0x9b64c2b0, 0x86d3d2d4, 0xa00ae278, 0xbdbdf21c};
    for (crc = ~crc; count; count--) {
        crc ^= *bytes++;
        crc = crc >> 4 ^ nibble_table[crc & 15];
        crc = crc >> 4 ^ nibble_table[crc & 15];
    }
    return ~crc;
}

/* Decodes one received byte into `frame`. Returns the content's length if the byte ends a frame with a valid CRC,
 * FRAME_CORRUPT if it ends an invalid frame, and FRAME_INCOMPLETE otherwise. */
static int decode_frame_byte(uint8_t byte) {
    static size_t length;
    /* The state of the current COBS block: its remaining data bytes, and whether an implicit zero ends it. */
    static uint8_t block_remaining, block_ends_with_zero, has_overflowed;
    if (byte == 0) {
        size_t frame_length = length;
        int is_malformed = has_overflowed || block_remaining || frame_length < CRC_BYTES;
        length = block_remaining = block_ends_with_zero = has_overflowed = 0;
        if (!frame_length) return FRAME_INCOMPLETE;
        if (is_malformed ||
            update_crc32(0, frame, frame_length - CRC_BYTES) != read_le32(frame + frame_length - CRC_BYTES))
            return FRAME_CORRUPT;
        return (int)(frame_length - CRC_BYTES);
    }
    if (block_remaining) {
        block_remaining--;
    } else {
        /* `byte` is the code byte of a new block, so the previous block's implicit zero is stored now. */
        uint8_t is_zero_pending = block_ends_with_zero;
        block_remaining = byte - 1;
        block_ends_with_zero = byte != 255;
        if (!is_zero_pending) return FRAME_INCOMPLETE;
        byte = 0;
    }
    if (length < FRAME_BYTES) frame[length++] = byte;
    else has_overflowed = 1;
    return FRAME_INCOMPLETE;
}

/* Appends the CRC to the content between `frame` and `end`, and transmits it as one COBS-encoded frame. */
static void send_frame(uint8_t *end) {
    static const uint8_t delimiter = 0;
    end = write_le32(end, update_crc32(0, frame, (size_t)(end - frame)));
    port_write(&delimiter, 1);
    for (const uint8_t *block = frame; block <= end;) {
        uint8_t block_length = 0;
        while (block_length < 254 && block + block_length < end && block[block_length]) block_length++;
        uint8_t code = block_length + 1;
        port_write(&code, 1);
        port_write(block, block_length);
        block += block_length + (block_length < 254);
    }
    port_write(&delimiter, 1);
}

#endif
