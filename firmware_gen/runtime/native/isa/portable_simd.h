/* The SIMD interface of kernels/simd.h in scalar C99. It makes no unaligned access, so it runs on a Cortex-M0. */
#define LANE_COUNT 1
typedef int32_t vec_s32;

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return *src; }

/* Clamps `x` to [-128, 127] with one comparison. */
ALWAYS_INLINE int32_t saturate_s8(int32_t x) { return (uint32_t)x + 128 > 255 ? 127 ^ x >> 31 : x; }

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    (void)count;
    *dst = (int8_t)saturate_s8(x + zero_point);
}

/* `is_scale_unrestricted` means that `multiplier` may be below 2^30. This implementation is correct either way. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    (void)is_scale_unrestricted;
    return doubling_high_mul_scalar(x, multiplier);
}

ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) {
    return ROUNDING_DIVIDE_BY_POT(x, GET_RIGHT_SHIFT_MINUS_ONE(shifts));
}

/* Requantizes one accumulator to int8. `channel_params` points to the channel's bias. The channel's multiplier is `nr`
 * words after the bias, and its shifts are 2 * `nr` words after the bias. `rounding` is a mode from fixed_point.h. */
ALWAYS_INLINE int32_t requantize_accumulator(int32_t accumulator, const int32_t *channel_params, int nr,
                                             int32_t zero_point, int rounding) {
    if (rounding == ROUND_ONCE)
        return saturate_s8(doubling_high_mul_scalar(accumulator, channel_params[nr]) + zero_point);
    const packed_multiplier scale = {channel_params[nr], channel_params[2 * nr]};
    if (rounding == ROUND_ANY_SCALE) accumulator = requantize_scalar(accumulator, scale);
    else accumulator = rounding_divide_by_pot(doubling_high_mul_scalar(accumulator, scale.multiplier), scale.shifts);
    return saturate_s8(accumulator + zero_point);
}
