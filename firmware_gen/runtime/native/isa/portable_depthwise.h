/* Depthwise convolution in scalar C99: implements compute_depthwise_tile for kernels/depthwise_tiled.h. A tile is a few
 * adjacent output pixels of one channel. Weights are int8, in row-major order. */
#define TILE_CHANNEL_COUNT 1
/* The caller applies any activation lookup table. */
#define TILE_APPLIES_LUT 0
#define MAX_TILE_PIXELS 4

/* Returns the size of `group_params` in int32 words. It holds one channel's bias, requantization parameters and
 * weights. */
ALWAYS_INLINE int count_group_words(depthwise_config config) {
    return CHANNEL_WORDS(config.rounding) + (config.height * config.width + 3) / 4;
}

ALWAYS_INLINE void compute_depthwise_tile(depthwise_config config, depthwise_tile tile,
                                          const depthwise_tiled_params *layer, const int32_t *group_params,
                                          const int8_t *const *rows, ptrdiff_t input_offset, int8_t *output,
                                          int32_t remaining_channels) {
    const int8_t *weights = (const int8_t *)(group_params + CHANNEL_WORDS(config.rounding));
    int32_t accumulators[MAX_TILE_PIXELS];
    (void)remaining_channels;
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++) accumulators[pixel] = group_params[0];
    NO_UNROLL for (int kernel_y = 0; kernel_y < config.height; kernel_y++, weights += config.width) {
        const int8_t *row = rows[kernel_y] + input_offset;
        UNROLL for (int kernel_x = 0; kernel_x < config.width; kernel_x++) {
            UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++) {
                const int column = tile.column + pixel * config.stride + kernel_x * config.dilation;
                const int32_t x = is_padding(config, column) ? layer->padding_value : row[column * config.channels];
                accumulators[pixel] += weights[kernel_x] * x;
            }
        }
    }
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++)
        output[pixel * config.channels] =
            (int8_t)requantize_accumulator(accumulators[pixel], group_params, 1, layer->zero_point, config.rounding);
}
