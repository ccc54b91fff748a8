/* The part of the C API that is shared by both backends: native (generated C kernels) and TFLite Micro. The engine is
 * the backend's code that runs the model. API(name) adds the model's prefix to a public name.
 * Before including this file, a backend defines the macros of api_settings.j2 and three functions:
 *   engine_begin          starts an inference. Returns 0, or -1 on failure.
 *   engine_get_input_row  returns the buffer for the next input row, or NULL once the outputs are ready.
 *   engine_advance        consumes that row. Returns 0, or -1 on failure. */
#include "bytes.h"
#include "decision.h"

static size_t row_bytes_filled, fed_row_count;

ALWAYS_INLINE size_t get_next_row_bytes(void) {
    size_t input = 0;
    for (size_t row = fed_row_count; input + 1 < INPUT_COUNT && row >= input_rows[input].rows; input++)
        row -= input_rows[input].rows;
    return input_rows[input].row_bytes;
}

/* Copies `count` bytes into the engine's input rows, each XORed with `xor_mask`. Returns 0 while more input is
 * needed, 1 once the outputs are ready, and -1 on excess input or an engine failure. */
ALWAYS_INLINE int feed_input(const void *bytes, size_t count, uint8_t xor_mask) {
    const int8_t *source = (const int8_t *)bytes;
    while (count) {
        int8_t *row = engine_get_input_row();
        if (!row) return -1;
        const size_t free_bytes = get_next_row_bytes() - row_bytes_filled;
        const size_t copy_bytes = count < free_bytes ? count : free_bytes;
        copy_bytes_xor(row + row_bytes_filled, source, (ptrdiff_t)copy_bytes, xor_mask);
        source += copy_bytes;
        count -= copy_bytes;
        row_bytes_filled += copy_bytes;
        if (copy_bytes == free_bytes) {
            row_bytes_filled = 0;
            fed_row_count++;
            if (engine_advance()) return -1;
        }
    }
    return !engine_get_input_row();
}

int API(feed_tensor)(const void *bytes, size_t count) { return feed_input(bytes, count, 0); }

#if defined(PIXEL_XOR_MASK)
int API(feed_pixels)(const uint8_t *pixels, size_t count) { return feed_input(pixels, count, PIXEL_XOR_MASK); }
#elif defined(PIXEL_BYTES)
#include "scaled_pixels.h"
#endif

int API(begin)(void) {
    row_bytes_filled = fed_row_count = 0;
#if defined(PIXEL_BYTES) && !defined(PIXEL_XOR_MASK)
    fed_pixel_bytes = 0;
#endif
    return engine_begin();
}

#ifdef PIXEL_BYTES
int API(classify)(const uint8_t *pixels, void *scores) {
    if (API(begin)() || API(feed_pixels)(pixels, PIXEL_BYTES) != 1) return -1;
    if (scores) copy_bytes_xor((int8_t *)scores, (const int8_t *)API(output)(0), SCORE_COUNT * sizeof(score_value), 0);
    return CLASS_COUNT ? API(best_class)() : 0;
}
#endif
