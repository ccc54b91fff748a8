/* MAX_POOL_2D and AVERAGE_POOL_2D. Padding is excluded from both the maximum and the average. */
#include "simd.h"
#include "window.h"

typedef struct {
    window_params window;
    const int8_t *lut;
} pool_params;

typedef struct {
    int32_t is_average, height, width, channels;
} pool_config;

/* The intersection of one output pixel's window with the input. `rows` holds the offsets of the input rows,
 * and `offset` is the window's distance in bytes from the start of each row. */
typedef struct {
    const program_word *rows;
    int32_t height, width;
    ptrdiff_t offset;
} pool_region;

/* max_s8 returns the elementwise int8 maximum of two `copy_unit`s, each a word or vector of COPY_UNIT_BYTES bytes. */
#ifndef ISA_HAS_MAX_S8
#ifdef COPY_UNIT_IS_VECTOR
typedef int8_t signed_copy_unit __attribute__((vector_size(sizeof(copy_unit))));
ALWAYS_INLINE copy_unit max_s8(copy_unit a, copy_unit b) {
    const copy_unit a_is_larger = (copy_unit)((signed_copy_unit)a > (signed_copy_unit)b);
    return (a & a_is_larger) | (b & ~a_is_larger);
}
#else
ALWAYS_INLINE copy_unit max_s8(copy_unit a, copy_unit b) {
    copy_unit result = 0;
    UNROLL for (int shift = 0; shift < 8 * COPY_UNIT_BYTES; shift += 8)
        result |= ((int8_t)(a >> shift) > (int8_t)(b >> shift) ? a : b) & 255u << shift;
    return result;
}
#endif
#endif

ALWAYS_INLINE copy_unit compute_max_pool(pool_config config, pool_region region, ptrdiff_t channel) {
    copy_unit result = *(const copy_unit *)(get_operand_pointer(region.rows[0]) + region.offset + channel);
    for (int32_t kernel_y = 0; kernel_y < region.height; kernel_y++) {
        const int8_t *row = get_operand_pointer(region.rows[kernel_y]) + region.offset + channel;
        for (int32_t kernel_x = kernel_y == 0; kernel_x < region.width; kernel_x++)
            result = max_s8(result, *(const copy_unit *)(row + kernel_x * config.channels));
    }
    return result;
}

ALWAYS_INLINE vec_s32 compute_average_pool(pool_config config, pool_region region, ptrdiff_t channel) {
    const int32_t count = region.height * region.width;
    vec_s32 accumulators = broadcast_s32(0);
    for (int32_t kernel_y = 0; kernel_y < region.height; kernel_y++) {
        const int8_t *row = get_operand_pointer(region.rows[kernel_y]) + region.offset + channel;
        for (int32_t kernel_x = 0; kernel_x < region.width; kernel_x++)
            accumulators += load_s8(row + kernel_x * config.channels);
    }
    /* Rounds to nearest, with ties away from zero. */
    return (accumulators + ((accumulators >> 31) | 1) * (count / 2)) / count;
}

ALWAYS_INLINE void compute_pool_pixel(pool_config config, pool_region region, int8_t *output) {
    if (config.is_average) {
        NO_UNROLL for (int32_t channel = 0; channel < config.channels; channel += LANE_COUNT)
            store_s8(output + channel, compute_average_pool(config, region, channel), 0,
                     config.channels % LANE_COUNT ? config.channels - channel : LANE_COUNT);
        return;
    }
    const int32_t remainder = config.channels % COPY_UNIT_BYTES, aligned_channels = config.channels - remainder;
    NO_UNROLL for (int32_t channel = 0; channel < aligned_channels; channel += COPY_UNIT_BYTES)
        *(copy_unit *)(output + channel) = compute_max_pool(config, region, channel);
    if (remainder) {
        const copy_unit tail = compute_max_pool(config, region, aligned_channels);
        UNROLL for (int index = 0; index < remainder; index++)
            output[aligned_channels + index] = ((const int8_t *)&tail)[index];
    }
}

/* Computes one output row. `full_region` is a separate case because its size is a compile-time constant, which lets the
 * loops unroll. */
ALWAYS_INLINE void run_pool(pool_config config, const pool_params *layer, const window_call *call) {
    const window_params window = layer->window;
    const program_word *rows = call->rows;
    int8_t *const output = get_arena_pointer(call->output);
    int32_t height = config.height;
    for (; rows[0] == NULL_OFFSET; rows++) height--;
    while (rows[height - 1] == NULL_OFFSET) height--;
    NO_UNROLL for (int32_t x = 0; x < window.output_width; x++) {
        const int32_t column = x * window.stride - window.padding, first_column = clamp(column, 0, window.input_width);
        const int32_t width = clamp(column + config.width, 0, window.input_width) - first_column;
        const pool_region full_region = {rows, config.height, config.width, first_column * config.channels},
                          clipped_region = {rows, height, width, first_column * config.channels};
        if (height == config.height && width == config.width)
            compute_pool_pixel(config, full_region, output + x * config.channels);
        else compute_pool_pixel(config, clipped_region, output + x * config.channels);
    }
    if (layer->lut) apply_lut(output, output, window.output_width * config.channels, layer->lut);
}

#define POOL_KERNEL(name, ...)                                                               \
    NEVER_INLINE void name(const void *parameters, const void *arguments, int8_t *scratch) { \
        const pool_config config = {__VA_ARGS__};                                            \
        (void)scratch;                                                                       \
        run_pool(config, parameters, arguments);                                             \
    }
