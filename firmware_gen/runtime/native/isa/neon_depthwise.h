/* Depthwise convolution for AArch64 NEON: implements compute_depthwise_tile for kernels/depthwise_tiled.h. A tile is
 * one output pixel of a group of 16 channels. Weights are [tap][16 channels], where a tap is one filter position. */
#define TILE_CHANNEL_COUNT 16
/* compute_depthwise_tile does not apply the activation's lookup table. */
#define TILE_APPLIES_LUT 0
/* With a 3x3 filter, a group's biases, requantization parameters and weights take 84 words, or 21 vector registers. */
#define MAX_CACHED_GROUP_WORDS 84

ALWAYS_INLINE int count_group_words(depthwise_config config) {
    return TILE_CHANNEL_COUNT * CHANNEL_WORDS(config.rounding) + TILE_CHANNEL_COUNT * config.height * config.width / 4;
}

ALWAYS_INLINE void compute_depthwise_tile(depthwise_config config, depthwise_tile tile,
                                          const depthwise_tiled_params *layer, const int32_t *group_params,
                                          const int8_t *const *rows, ptrdiff_t input_offset, int8_t *output,
                                          int32_t remaining_channels) {
    const int32_t *weights = group_params + TILE_CHANNEL_COUNT * CHANNEL_WORDS(config.rounding);
    const int last_tap = config.height * config.width - 1;
    vec_s32 accumulators = load_s32(group_params);
    int16x8_t low = {0}, high = {0};
    UNROLL for (int kernel_y = 0; kernel_y < config.height; kernel_y++) {
        UNROLL for (int kernel_x = 0; kernel_x < config.width; kernel_x++) {
            const int tap = kernel_y * config.width + kernel_x, column = tile.column + kernel_x * config.dilation;
            const int8x16_t tap_weights = vreinterpretq_s8_s32(vld1q_s32(weights + TILE_CHANNEL_COUNT / 4 * tap));
            const int8x16_t x = is_padding(config, column)
                                    ? vdupq_n_s8((int8_t)layer->padding_value)
                                    : vld1q_s8(rows[kernel_y] + input_offset + column * config.channels);
            low = vmlal_s8(low, vget_low_s8(x), vget_low_s8(tap_weights)), high = vmlal_high_s8(high, x, tap_weights);
            /* Widen to int32 after every second tap, because the sum of two int8 products fits in int16. If a weight
             * can be -128 (HAS_FULL_RANGE_WEIGHTS), that sum can overflow, so widen after every tap. */
            if (HAS_FULL_RANGE_WEIGHTS || tap % 2 || tap == last_tap) {
                accumulators = accumulate_s16(accumulators, low, high);
                low = high = (int16x8_t){0};
            }
        }
    }
    store_s8_bounded(output, requantize_with_mode(accumulators, group_params, LANE_COUNT, config.rounding),
                     layer->zero_point, config.channels % TILE_CHANNEL_COUNT ? remaining_channels : LANE_COUNT,
                     config.fits_int16);
}
