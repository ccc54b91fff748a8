/* The Helium micro-kernel for kernels/depthwise_tiled.h. It computes a tile: up to two adjacent output pixels of one
 * group of eight channels. Inputs and weights are loaded into int16 lanes.
 *
 * VMULLB multiplies the even channels and VMULLT the odd ones. `group_params` therefore holds the biases and
 * requantization parameters of the even channels, then those of the odd channels, then int8 weights as [tap][8].
 * A tap is one (y, x) position of the filter. */
#define TILE_CHANNEL_COUNT 8
/* The caller applies any activation lookup table. */
#define TILE_APPLIES_LUT 0
#define MAX_TILE_PIXELS 2

/* Returns the size of one group's `group_params`, in int32 words. */
ALWAYS_INLINE int count_group_words(depthwise_config config) {
    return TILE_CHANNEL_COUNT * CHANNEL_WORDS(config.rounding) + TILE_CHANNEL_COUNT * config.height * config.width / 4;
}

ALWAYS_INLINE void accumulate_row(depthwise_config config, depthwise_tile tile, vec_s32 *even, vec_s32 *odd,
                                  const int8_t *row, const int8_t *weights, int32_t padding_value) {
    UNROLL for (int kernel_x = 0; kernel_x < config.width; kernel_x++) {
        const int16x8_t tap_weights = vldrbq_s16(weights + TILE_CHANNEL_COUNT * kernel_x);
        UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++) {
            const int column = tile.column + pixel * config.stride + kernel_x * config.dilation;
            const int16x8_t x = is_padding(config, column) ? vdupq_n_s16((int16_t)padding_value)
                                                           : vldrbq_s16(row + column * config.channels);
            even[pixel] += vmullbq_int_s16(x, tap_weights);
            odd[pixel] += vmulltq_int_s16(x, tap_weights);
            /* Prevents the optimizer from doing all multiplications first, which spills registers. */
            __asm__ volatile("" : "+w"(even[pixel]), "+w"(odd[pixel]));
        }
    }
}

ALWAYS_INLINE void compute_depthwise_tile(depthwise_config config, depthwise_tile tile,
                                          const depthwise_tiled_params *layer, const int32_t *group_params,
                                          const int8_t *const *rows, ptrdiff_t input_offset, int8_t *output,
                                          int32_t remaining_channels) {
    vec_s32 even[MAX_TILE_PIXELS], odd[MAX_TILE_PIXELS];
    /* Prevents the optimizer from hoisting the parameter loads out of the loop over tiles. */
    VOLATILE_OPTIMIZATION_BARRIER(group_params);
    const int32_t *odd_params = group_params + LANE_COUNT * CHANNEL_WORDS(config.rounding);
    const int8_t *weights = (const int8_t *)(group_params + TILE_CHANNEL_COUNT * CHANNEL_WORDS(config.rounding));
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++)
        even[pixel] = load_s32(group_params), odd[pixel] = load_s32(odd_params);
    const int row_bytes = TILE_CHANNEL_COUNT * config.width;
    if (config.height <= 3) {
        UNROLL for (int kernel_y = 0; kernel_y < config.height; kernel_y++)
            accumulate_row(config, tile, even, odd, rows[kernel_y] + input_offset, weights + kernel_y * row_bytes,
                           layer->padding_value);
    } else {
        NO_UNROLL for (int kernel_y = 0; kernel_y < config.height; kernel_y++)
            accumulate_row(config, tile, even, odd, rows[kernel_y] + input_offset, weights + kernel_y * row_bytes,
                           layer->padding_value);
    }
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++, output += config.channels) {
        const vec_s32 even_results = requantize_with_mode(even[pixel], group_params, LANE_COUNT, config.rounding),
                      odd_results = requantize_with_mode(odd[pixel], odd_params, LANE_COUNT, config.rounding);
        const int16x8_t bytes = narrow_interleaved(even_results, odd_results, layer->zero_point);
        if (config.channels % TILE_CHANNEL_COUNT) vstrbq_p_s16(output, bytes, vctp16q((uint32_t)remaining_channels));
        else vstrbq_s16(output, bytes);
    }
}
