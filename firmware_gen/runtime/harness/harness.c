/* The harness: the device's side of the serial protocol that `firmware_gen verify`, `run`, `profile` and `capture` use.
 * The board's code implements the port_* functions, and MODEL(name) is a function of the generated model.
 *
 * A protocol frame starts with its type and a 16-bit sequence number. The reply repeats both. Integers are
 * little-endian. The engine is the code that runs the model.
 * Every request is idempotent, so the host recovers from a lost or corrupt frame by retransmitting the request.
 * Each request handler writes its reply to `body`, and returns the address after the reply's last byte. */
#include "frames.h"

/* Version 3 adds the accepted flag to the result. Without thresholds, that flag follows from the other fields. */
#if MODEL_MACRO(HAS_THRESHOLDS)
#define PROTOCOL_VERSION 3
#else
#define PROTOCOL_VERSION 2
#endif
#define HEADER_BYTES 3
/* Set in the type byte of every reply. */
#define REPLY_FLAG 0x80
/* The flags byte and the 32-bit offset that start the body of a TYPE_INPUT request. */
#define INPUT_PREFIX_BYTES 5

enum { TYPE_HELLO = 1, TYPE_INPUT, TYPE_RESULT, TYPE_LAYERS, TYPE_LABEL, TYPE_CAPTURE, TYPE_PIXELS, TYPE_NAK = 0x7f };
enum {
    NAK_CORRUPT_FRAME = 1,
    NAK_INVALID_REQUEST,
    NAK_OUT_OF_ORDER,
    NAK_ENGINE_FAILED,
    NAK_NO_CAMERA,
    NAK_CAMERA_FAILED
};
enum { FLAG_PIXELS = 1, FLAG_PROFILE = 2, FLAG_CHECKSUMS = 4 };

static uint8_t *const body = frame + HEADER_BYTES;

/* The inference that is in progress, or that finished last. */
static struct {
    uint32_t received_bytes, input_crc, last_frame_crc;
    int is_pixels;
    uint64_t ticks;
} inference;

static const harness_camera *camera;
static struct {
    const uint8_t *bytes;
    /* The sequence number of the request that captured this camera frame. */
    uint32_t sequence_number;
} captured_frame;

/* Per layer: its clock ticks with FLAG_PROFILE, or the CRC-32 of its output with FLAG_CHECKSUMS. */
static uint32_t layer_stats[HARNESS_LAYER_COUNT];
static uint64_t layer_start_ticks, clock_overhead_ticks;

/* Pixel data has one byte per channel, whatever the type of the input tensor. */
static uint32_t get_input_size(int is_pixels) { return is_pixels ? HARNESS_PIXEL_BYTES : HARNESS_INPUT_BYTES; }

static uint8_t *write_nak(uint8_t error_code) {
    frame[0] = TYPE_NAK;
    body[0] = error_code;
    return body + 1;
}

static uint64_t get_elapsed_ticks(uint64_t start_ticks) {
    uint64_t ticks = port_clock() - start_ticks;
    return ticks > clock_overhead_ticks ? ticks - clock_overhead_ticks : 0;
}

static void record_layer_checksum(int layer, const void *output, size_t count) {
    layer_stats[layer] = update_crc32(layer_stats[layer], output, count);
}

static void record_layer_ticks(int layer, const void *output, size_t count) {
    (void)output, (void)count;
    layer_stats[layer] += (uint32_t)get_elapsed_ticks(layer_start_ticks);
    layer_start_ticks = port_clock();
}

/* Reply: protocol version, maximum payload size, clock rate, engine ID, and the model's SHA-256.
 * The engine ID is 1 for TFLM, and 0 for generated C code. */
static uint8_t *handle_hello_request(void) {
    static const uint8_t digest[32] = HARNESS_DIGEST;
    uint8_t *end = write_le32(
        write_le32(write_le32(write_le32(body, PROTOCOL_VERSION), HARNESS_PAYLOAD_BYTES), port_clock_rate()),
        HARNESS_IS_TFLM);
    for (size_t index = 0; index < sizeof digest; index++) *end++ = digest[index];
    /* An emulator's instruction count is deterministic, so the overhead of reading it can be subtracted. */
    uint64_t start_ticks = port_clock(), overhead_ticks = port_clock() - start_ticks;
    clock_overhead_ticks = port_clock_rate() ? 0 : overhead_ticks;
    harness_forget();
    return end;
}

/* Request: flags, offset, and the input bytes at that offset. The model runs incrementally as the bytes arrive.
 * Only the time spent in the model is counted. */
static uint8_t *handle_input_request(size_t length) {
    const uint8_t flags = body[0], *bytes = body + INPUT_PREFIX_BYTES;
    const uint32_t offset = read_le32(body + 1), count = (uint32_t)length - INPUT_PREFIX_BYTES,
                   frame_crc = read_le32(body + length);
    /* A retransmitted request is acknowledged without feeding its bytes again. */
    if (inference.received_bytes == offset + count && frame_crc == inference.last_frame_crc) return body;
    const int is_pixels = flags & FLAG_PIXELS;
    if (offset && (offset != inference.received_bytes || is_pixels != inference.is_pixels))
        return write_nak(NAK_OUT_OF_ORDER);
    if (count > get_input_size(is_pixels) - offset) return write_nak(NAK_OUT_OF_ORDER);
    if (!offset) {
        inference.is_pixels = is_pixels;
        inference.input_crc = 0;
        inference.ticks = 0;
        for (int layer = 0; layer < HARNESS_LAYER_COUNT; layer++) layer_stats[layer] = 0;
        MODEL(observe)(flags & FLAG_PROFILE     ? record_layer_ticks
                       : flags & FLAG_CHECKSUMS ? record_layer_checksum
                                                : NULL);
        /* TFLM allocates its tensors in the first call, which must not count as inference latency. */
        if (HARNESS_IS_TFLM) MODEL(begin)();
    }
    uint64_t start_ticks = layer_start_ticks = port_clock();
    int status = offset ? 0 : MODEL(begin)();
    if (!status) status = is_pixels ? HARNESS_FEED_PIXELS(bytes, count) : MODEL(feed_tensor)(bytes, count);
    inference.ticks += get_elapsed_ticks(start_ticks);
    inference.input_crc = update_crc32(inference.input_crc, bytes, count);
    inference.last_frame_crc = frame_crc;
    inference.received_bytes = status < 0 ? 0 : offset + count;
    return status < 0 ? write_nak(NAK_ENGINE_FAILED) : body;
}

/* Reply: ticks, the input's CRC-32, peak stack usage, the top-1 class, its probability, the in-distribution flag
 * (`known`), in version 3 the accepted flag, and then the bytes of the concatenated output tensors from `offset`. */
static uint8_t *handle_result_request(uint32_t offset) {
    static const uint32_t output_sizes[] = HARNESS_OUTPUT_BYTES;
    if (inference.received_bytes != get_input_size(inference.is_pixels)) return write_nak(NAK_OUT_OF_ORDER);
    uint8_t *end = write_le32(write_le32(body, (uint32_t)inference.ticks), (uint32_t)(inference.ticks >> 32));
    const int top_class = MODEL(best_class)();
    end = write_le32(write_le32(write_le32(end, inference.input_crc), port_stack_used()), (uint32_t)top_class);
    end = write_le32(write_le32(end, (uint32_t)MODEL(probability)(top_class)), (uint32_t)MODEL(known)());
    if (PROTOCOL_VERSION >= 3) end = write_le32(end, (uint32_t)MODEL(accepted)());
    const uint8_t *limit = end + HARNESS_PAYLOAD_BYTES;
    for (size_t index = 0; index < sizeof output_sizes / sizeof *output_sizes && end < limit;
         offset -= output_sizes[index++])
        while (offset < output_sizes[index] && end < limit)
            *end++ = ((const uint8_t *)MODEL(output)((int)index))[offset++];
    return end;
}

/* Reply: the entries of `layer_stats` from index `layer`, as many as fit in one payload. */
static uint8_t *handle_layers_request(uint32_t layer) {
    if (inference.received_bytes != get_input_size(inference.is_pixels)) return write_nak(NAK_OUT_OF_ORDER);
    uint8_t *end = body;
    for (; layer < HARNESS_LAYER_COUNT && end + 4 <= body + HARNESS_PAYLOAD_BYTES; layer++)
        end = write_le32(end, layer_stats[layer]);
    return end;
}

/* Reply: the name of the class, truncated to one payload and not null-terminated. */
static uint8_t *handle_label_request(uint32_t class_index) {
    uint8_t *end = body;
    for (const char *text = MODEL(label)((int)class_index); text && *text && end < body + HARNESS_PAYLOAD_BYTES;)
        *end++ = (uint8_t)*text++;
    return end;
}

/* Reply: the camera frame's format, width, height, stride and size in bytes.
 * A retransmitted request does not capture a second camera frame. */
static uint8_t *handle_capture_request(void) {
    const uint32_t sequence_number = frame[1] | (uint32_t)frame[2] << 8;
    if (!camera) return write_nak(NAK_NO_CAMERA);
    if (!captured_frame.bytes || captured_frame.sequence_number != sequence_number)
        captured_frame.bytes = camera->grab();
    captured_frame.sequence_number = sequence_number;
    if (!captured_frame.bytes) return write_nak(NAK_CAMERA_FAILED);
    uint8_t *end = write_le32(write_le32(write_le32(body, camera->format), camera->width), camera->height);
    return write_le32(write_le32(end, camera->stride), camera->bytes);
}

/* Reply: the bytes of the captured camera frame from `offset`, as many as fit in one payload. */
static uint8_t *handle_pixels_request(uint32_t offset) {
    if (!captured_frame.bytes) return write_nak(NAK_OUT_OF_ORDER);
    uint8_t *end = body;
    while (offset < camera->bytes && end < body + HARNESS_PAYLOAD_BYTES) *end++ = captured_frame.bytes[offset++];
    return end;
}

/* `length` is the result of decode_frame_byte(), so it is negative for a corrupt frame. */
static uint8_t *dispatch_request(int length) {
    if (length < HEADER_BYTES) return write_nak(NAK_CORRUPT_FRAME);
    length -= HEADER_BYTES;
    if (frame[0] == TYPE_HELLO) return handle_hello_request();
    if (frame[0] == TYPE_INPUT && length > INPUT_PREFIX_BYTES) return handle_input_request((size_t)length);
    if (frame[0] == TYPE_RESULT && length == 4) return handle_result_request(read_le32(body));
    if (frame[0] == TYPE_LAYERS && length == 4) return handle_layers_request(read_le32(body));
    if (frame[0] == TYPE_LABEL && length == 4) return handle_label_request(read_le32(body));
    if (frame[0] == TYPE_CAPTURE && length == 0) return handle_capture_request();
    if (frame[0] == TYPE_PIXELS && length == 4) return handle_pixels_request(read_le32(body));
    return write_nak(NAK_INVALID_REQUEST);
}

void harness_use_camera(const harness_camera *board_camera) { camera = board_camera; }

/* Resets the harness: discards the current inference and the camera frame, and removes the per-layer callback. */
void harness_forget(void) {
    inference.received_bytes = 0;
    captured_frame.bytes = NULL;
    MODEL(observe)(NULL);
}

void harness_receive(const uint8_t *bytes, size_t count) {
    for (; count; count--) {
        int length = decode_frame_byte(*bytes++);
        /* Replies are ignored: on a serial line with echo, the device would otherwise reply to itself forever. */
        if (length == FRAME_INCOMPLETE || (length > 0 && frame[0] & REPLY_FLAG)) continue;
        uint8_t *end = dispatch_request(length);
        frame[0] |= REPLY_FLAG;
        send_frame(end);
    }
}
