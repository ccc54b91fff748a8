/* Depthwise convolution of any shape, through an indirection buffer that holds one input pointer for each filter
 * tap. A tap is one (y, x) position of the filter. */
#include "simd.h"
#include "window.h"

typedef struct {
    window_params window;
    /* The weights of each group of LANE_COUNT channels, stored two taps at a time. */
    const tap_weight *weights;
    channel_epilogue epilogue;
    /* Scratch starts with the indirection buffer. A row of padding values follows at this offset. */
    int32_t padding_row_offset;
} depthwise_params;

typedef const int8_t *tap_pointer MAY_ALIAS;

/* Computes `pixel_count` consecutive output pixels. `kernel_size` is 0 for the generic code. Otherwise, it is the
 * compile-time size of a square kernel, and the channel count must be a multiple of LANE_COUNT. */
ALWAYS_INLINE void compute_depthwise_range(const depthwise_params *layer, int8_t *restrict output,
                                           const tap_pointer *restrict taps, int32_t pixel_count, int kernel_size) {
    const ptrdiff_t channels = layer->window.channels, input_stride = layer->window.stride * channels,
                    input_bytes = pixel_count * input_stride;
    const int32_t tap_count = kernel_size ? kernel_size * kernel_size : layer->window.height * layer->window.width,
                  zero_point = layer->epilogue.zero_point;
    const tap_weight *weights = layer->weights;
    const int32_t *channel_params = layer->epilogue.channel_params;
    NO_UNROLL for (ptrdiff_t channel = 0; channel < channels; channel += LANE_COUNT) {
        int8_t *restrict dst = output + channel;
        ptrdiff_t offset = channel, end = channel + input_bytes;
        NO_UNROLL do {
            vec_s32 accumulators = load_s32(channel_params);
#ifdef ISA_HAS_FEW_REGISTERS
            /* Prevents the optimizer from keeping one advancing pointer for each tap, which spills to the stack. */
            OPTIMIZATION_BARRIER(offset);
#endif
            if (kernel_size) {
                UNROLL for (int tap = 0; tap < kernel_size * kernel_size - 1; tap += 2)
                    accumulators = accumulate_taps(accumulators, taps[tap] + offset, taps[tap + 1] + offset,
                                                   weights + tap * LANE_COUNT, 1);
            } else {
                NO_UNROLL for (int32_t tap = 0; tap < tap_count - 1; tap += 2)
                    accumulators = accumulate_taps(accumulators, taps[tap] + offset, taps[tap + 1] + offset,
                                                   weights + tap * LANE_COUNT, 1);
            }
            if (tap_count & 1)
                accumulators = accumulate_taps(accumulators, taps[tap_count - 1] + offset, NULL,
                                               weights + (tap_count - 1) * LANE_COUNT, 0);
            store_s8(dst, requantize_per_channel(accumulators, channel_params, LANE_COUNT), zero_point,
                     kernel_size ? LANE_COUNT : channels - channel);
            dst += channels;
        } while ((offset += input_stride) != end);
        weights += ((tap_count + 1) & ~1) * LANE_COUNT;
        channel_params += MAX_CHANNEL_WORDS * LANE_COUNT;
    }
}

NEVER_INLINE void compute_depthwise_range_3x3(const depthwise_params *layer, int8_t *restrict output,
                                              const tap_pointer *restrict taps, int32_t pixel_count) {
    compute_depthwise_range(layer, output, taps, pixel_count, 3);
}

/* Interior pixels are those that read no horizontal padding. The indirection buffer is built once for all interior
 * pixels of the row, and once for each other pixel. */
ALWAYS_INLINE void compute_depthwise_row(const depthwise_params *layer, const window_call *call, int8_t *scratch,
                                         int kernel_size) {
    const window_params window = layer->window;
    const int32_t height = kernel_size ? kernel_size : window.height, width = kernel_size ? kernel_size : window.width;
    const program_word *rows = call->rows;
    tap_pointer *taps = (tap_pointer *)(void *)scratch;
    int8_t *output = get_arena_pointer(call->output), *padding_row = scratch + layer->padding_row_offset;
    /* A kernel row in the vertical padding reads a full row of padding values. Horizontal padding needs one pixel. */
    fill_bytes_padded(padding_row, window.padding_value,
                      (rows[0] == NULL_OFFSET || rows[height - 1] == NULL_OFFSET ? window.input_width : 1) *
                          window.channels);
    NO_UNROLL for (int32_t x = 0, pixel_count; x < window.output_width; x += pixel_count) {
        pixel_count = x == window.interior_start ? window.interior_end - x : 1;
        NO_UNROLL for (int32_t kernel_y = 0; kernel_y < height; kernel_y++) {
            const int8_t *row = get_input_row(rows[kernel_y]);
            for (int32_t kernel_x = 0; kernel_x < width; kernel_x++) {
                OPTIMIZATION_BARRIER(row);
                taps[kernel_y * width + kernel_x] = get_tap_pointer(&window, row, x, kernel_x, padding_row);
            }
        }
        if (kernel_size) compute_depthwise_range_3x3(layer, output + x * window.channels, taps, pixel_count);
        else compute_depthwise_range(layer, output + x * window.channels, taps, pixel_count, 0);
    }
    if (layer->epilogue.lut) apply_lut(output, output, window.output_width * window.channels, layer->epilogue.lut);
}

static void run_depthwise(const void *parameters, const void *arguments, int8_t *scratch) {
    const depthwise_params *layer = parameters;
    if (layer->window.height == 3 && layer->window.width == 3 && layer->window.channels % LANE_COUNT == 0)
        compute_depthwise_row(layer, arguments, scratch, 3);
    else compute_depthwise_row(layer, arguments, scratch, 0);
}
