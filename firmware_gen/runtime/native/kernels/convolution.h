/* Convolution as im2col + GEMM. im2col copies each output pixel's receptive field into the scratch buffer, one
 * segment at a time. A segment is the input under one row of the filter: `segment_bytes` contiguous bytes.
 *
 * `rows` holds the offset of each input row that the filter reads, or NULL_OFFSET for a row in the padding. */
#include "gemm_layer.h"
#include "window.h"

typedef struct {
    gemm_layer_params gemm_layer;
    window_params window;
    /* The im2col buffer: its offset in scratch, and its capacity in output pixels. */
    int32_t im2col_offset, im2col_pixel_count;
} convolution_params;

typedef struct {
    /* The strides are in bytes, between consecutive output pixels. `im2col_stride` includes padding, because segments
     * are copied in whole `copy_unit`s: words or vectors of COPY_UNIT_BYTES bytes. */
    int32_t segment_bytes, input_stride, im2col_stride;
} im2col_config;

ALWAYS_INLINE void copy_segment(im2col_config config, int8_t *dst, const int8_t *src) {
    UNROLL for (int offset = 0; offset < config.segment_bytes; offset += COPY_UNIT_BYTES)
        *(copy_unit *)(dst + offset) = *(const copy_unit *)(src + offset);
}

ALWAYS_INLINE void fill_segment(im2col_config config, int8_t *dst, int32_t padding_value) {
    UNROLL for (int offset = 0; offset < config.segment_bytes; offset += COPY_UNIT_BYTES)
        *(copy_unit *)(dst + offset) = BROADCAST_BYTE(padding_value);
}

ALWAYS_INLINE void copy_segments(im2col_config config, int8_t *dst, const int8_t *src, int32_t segment_count) {
    /* The first layer of a network has many segments of a few bytes each, so loop overhead matters. */
    if (config.segment_bytes <= 4 * COPY_UNIT_BYTES) {
        NO_UNROLL for (; segment_count >= 4;
                       segment_count -= 4, dst += 4 * config.im2col_stride, src += 4 * config.input_stride) {
            UNROLL for (int segment = 0; segment < 4; segment++)
                copy_segment(config, dst + segment * config.im2col_stride, src + segment * config.input_stride);
        }
    }
    NO_UNROLL for (; segment_count; segment_count--, dst += config.im2col_stride, src += config.input_stride)
        copy_segment(config, dst, src);
}

/* im2col for `count` output pixels from column `x`, none of which reads horizontal padding. */
ALWAYS_INLINE void im2col_interior(im2col_config config, const window_params *window, const program_word *rows,
                                   int8_t *dst, int32_t x, int32_t count) {
    const ptrdiff_t offset = x * config.input_stride - window->padding * window->channels;
    const int32_t padding_value = window->padding_value;
    NO_UNROLL for (const program_word *end = rows + window->height; rows != end; rows++, dst += config.segment_bytes) {
        if (*rows != NULL_OFFSET) {
            copy_segments(config, dst, get_operand_pointer(*rows) + offset, count);
        } else {
            NO_UNROLL for (int32_t segment = 0; segment < count; segment++)
                fill_segment(config, dst + segment * config.im2col_stride, padding_value);
        }
    }
}

/* im2col for one output pixel that reads horizontal padding. Each copy or fill may write past the end of its
 * destination, so the writes must run from left to right. */
NEVER_INLINE void im2col_border(const window_params *window, const program_word *rows, int8_t *dst, int32_t x) {
    const int32_t column = x * window->stride - window->padding, padding_value = window->padding_value,
                  channels = window->channels;
    const ptrdiff_t segment_bytes = window->width * channels, valid_start = clamp(-column, 0, window->width) * channels,
                    valid_end = clamp(window->input_width - column, 0, window->width) * channels;
    NO_UNROLL for (const program_word *rows_end = rows + window->height; rows != rows_end;
                   rows++, dst += segment_bytes) {
        if (*rows == NULL_OFFSET || valid_start >= valid_end) {
            fill_bytes_padded(dst, padding_value, segment_bytes);
            continue;
        }
        if (valid_start) fill_bytes_padded(dst, padding_value, valid_start);
        copy_bytes_padded(dst + valid_start, get_operand_pointer(*rows) + (column * channels + valid_start),
                          valid_end - valid_start);
        if (valid_end != segment_bytes) fill_bytes_padded(dst + valid_end, padding_value, segment_bytes - valid_end);
    }
}

NEVER_INLINE void im2col_dilated(const window_params *window, const program_word *rows, int8_t *dst, int32_t x) {
    for (int32_t kernel_y = 0; kernel_y < window->height; kernel_y++) {
        for (int32_t kernel_x = 0; kernel_x < window->width; kernel_x++, dst += window->channels) {
            const int8_t *tap = get_tap_pointer(window, get_input_row(rows[kernel_y]), x, kernel_x, NULL);
            if (tap) copy_bytes_padded(dst, tap, window->channels);
            else fill_bytes_padded(dst, window->padding_value, window->channels);
        }
    }
}

/* `call->rows` holds window->height input rows for each output row. On a narrow feature map a call has several
 * output rows, so that each weight load serves more pixels. */
ALWAYS_INLINE void run_convolution(im2col_config config, int is_dilated, const convolution_params *layer,
                                   const multirow_window_call *call, int8_t *scratch) {
    const window_params *window = &layer->window;
    const program_word *rows = call->rows;
    int8_t *const im2col_buffer = scratch + layer->im2col_offset, *output = get_arena_pointer(call->output);
    int32_t x = 0;
    NO_UNROLL for (int32_t remaining = (int32_t)call->output_row_count * window->output_width, pixel_count; remaining;
                   remaining -= pixel_count) {
        pixel_count = clamp(remaining, 0, layer->im2col_pixel_count);
        NO_UNROLL for (int32_t filled_count = 0, count; filled_count < pixel_count; filled_count += count) {
            int8_t *dst = im2col_buffer + filled_count * config.im2col_stride;
            const int is_interior = !is_dilated && x >= window->interior_start && x < window->interior_end;
            count = is_interior ? clamp(window->interior_end - x, 0, pixel_count - filled_count) : 1;
            if (is_interior) im2col_interior(config, window, rows, dst, x, count);
            else if (is_dilated) im2col_dilated(window, rows, dst, x);
            else im2col_border(window, rows, dst, x);
            if ((x += count) == window->output_width) x = 0, rows += window->height;
        }
        run_gemm_layer(&layer->gemm_layer, output, im2col_buffer, config.im2col_stride, pixel_count, scratch);
        output += pixel_count * layer->gemm_layer.output_channels;
    }
}

#define CONVOLUTION_KERNEL(name, is_dilated, ...)                                            \
    NEVER_INLINE void name(const void *parameters, const void *arguments, int8_t *scratch) { \
        const im2col_config config = {__VA_ARGS__};                                          \
        run_convolution(config, is_dilated, parameters, arguments, scratch);                 \
    }
