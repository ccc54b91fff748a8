/* Implements kernels/depthwise_tiled.h for Arm's DSP extension. A tile is a few adjacent output pixels of one channel.
 * The inputs of two kernel rows are packed into one word, so that one SMLAD accumulates two taps. Weights are int16,
 * laid out as [row pair][kernel_x][2]. If the kernel height is odd, the weights of the last row follow. */
#define TILE_CHANNEL_COUNT 1
#define TILE_APPLIES_LUT 1
#define MAX_TILE_PIXELS 8

/* Returns the number of int32 words that hold a group's bias, requantization parameters and weights. A group is the
 * channels of one tile, which here is a single channel. */
ALWAYS_INLINE int count_group_words(depthwise_config config) {
    return CHANNEL_WORDS(config.rounding) + (config.height * config.width + 1) / 2;
}

ALWAYS_INLINE int32_t pack_s16x2(int32_t lower, int32_t upper) {
    __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(lower) : "r"(lower), "r"(upper));
    return lower;
}

ALWAYS_INLINE int32_t accumulate_product(int32_t accumulator, int32_t x, int32_t weights, int use_upper_half) {
    if (use_upper_half) __asm__("smlabt %0, %1, %2, %3" : "=r"(accumulator) : "r"(x), "r"(weights), "r"(accumulator));
    else __asm__("smlabb %0, %1, %2, %3" : "=r"(accumulator) : "r"(x), "r"(weights), "r"(accumulator));
    return accumulator;
}

/* Accumulates one kernel row, or two if `has_second`. Both halfwords of `padding_pair` hold the padding value. */
ALWAYS_INLINE void accumulate_rows(depthwise_config config, depthwise_tile tile, int32_t *accumulators,
                                   const int8_t *const *rows, ptrdiff_t input_offset, const int32_t *weights,
                                   int32_t padding_pair, int has_second) {
    const int8_t *first_row = rows[0] + input_offset, *second_row = rows[has_second] + input_offset;
    OPTIMIZATION_BARRIER(first_row);
    if (has_second) OPTIMIZATION_BARRIER(second_row);
    const int last_offset = (tile.pixel_count - 1) * config.stride + (config.width - 1) * config.dilation;
    UNROLL_FULLY for (int offset = 0; offset <= last_offset; offset++) {
        const int column = tile.column + offset;
        int32_t x = padding_pair;
        if (!is_column_used(config, tile, offset)) continue;
        if (!is_padding(config, column)) {
            x = first_row[column * config.channels];
            if (has_second) x = pack_s16x2(x, second_row[column * config.channels]);
        }
        UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++) {
            UNROLL for (int kernel_x = 0; kernel_x < config.width; kernel_x++) {
                if (pixel * config.stride + kernel_x * config.dilation != offset) continue;
                if (has_second)
                    accumulators[pixel] = accumulate_dual_product(accumulators[pixel], x, weights[kernel_x]);
                else
                    accumulators[pixel] =
                        accumulate_product(accumulators[pixel], x, weights[kernel_x / 2], kernel_x % 2);
            }
        }
    }
}

ALWAYS_INLINE void compute_depthwise_tile(depthwise_config config, depthwise_tile tile,
                                          const depthwise_tiled_params *layer, const int32_t *group_params,
                                          const int8_t *const *rows, ptrdiff_t input_offset, int8_t *output,
                                          int32_t remaining_channels) {
    const int32_t padding_pair = pack_s16x2(layer->padding_value, layer->padding_value),
                  row_pair_count = config.height / 2;
    int32_t accumulators[MAX_TILE_PIXELS];
    (void)remaining_channels;
    /* Prevents the optimizer from hoisting the parameter loads out of the row loop and then spilling them. */
    VOLATILE_OPTIMIZATION_BARRIER(group_params);
    const int32_t *weights = group_params + CHANNEL_WORDS(config.rounding);
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++) accumulators[pixel] = group_params[0];
    NO_UNROLL for (int pair = 0; pair < row_pair_count; pair++)
        accumulate_rows(config, tile, accumulators, rows + 2 * pair, input_offset, weights + pair * config.width,
                        padding_pair, 1);
    if (config.height % 2)
        accumulate_rows(config, tile, accumulators, rows + 2 * row_pair_count, input_offset,
                        weights + row_pair_count * config.width, padding_pair, 0);
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++)
        accumulators[pixel] =
            requantize_accumulator(accumulators[pixel], group_params, 1, layer->zero_point, config.rounding);
    if (config.has_lut) {
        const int8_t *lut_center = layer->lut + 128;
        OPTIMIZATION_BARRIER(lut_center);
        UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++)
            accumulators[pixel] = lut_center[accumulators[pixel]];
    }
    UNROLL for (int pixel = 0; pixel < tile.pixel_count; pixel++)
        output[pixel * config.channels] = (int8_t)accumulators[pixel];
}
