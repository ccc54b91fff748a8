/* The SIMD abstraction. Kernels are written once, on `vec_s32`: LANE_COUNT int32 values that support C's operators.
 *
 * The instruction set's header (ISA_SIMD) defines that type and four functions:
 * - load_s8 loads LANE_COUNT int8 values and sign-extends them.
 * - store_s8 adds a zero point, saturates to int8, and stores the first min(count, LANE_COUNT) lanes.
 * - doubling_high_mul and rounding_divide_by_pot are gemmlowp's requantization primitives.
 *
 * Some default implementations below are guarded by #ifndef. To replace one, the instruction set's header defines
 * the guard macro. */
#ifndef SIMD_H_
#define SIMD_H_

#include "fixed_point.h"
#include "memory.h"
#include ISA_SIMD

#if LANE_COUNT == 1
ALWAYS_INLINE vec_s32 broadcast_s32(int32_t value) { return value; }
ALWAYS_INLINE vec_s32 load_s32(const int32_t *src) { return *src; }
ALWAYS_INLINE void store_s32(int32_t *dst, vec_s32 x) { *dst = x; }
ALWAYS_INLINE vec_s32 shift_left(vec_s32 x, vec_s32 shift) { return (vec_s32)((uint32_t)x << shift); }
#else
typedef int32_t unaligned_vec_s32 __attribute__((vector_size(4 * LANE_COUNT), aligned(4), may_alias));
typedef uint32_t vec_u32 __attribute__((vector_size(4 * LANE_COUNT)));
ALWAYS_INLINE vec_s32 broadcast_s32(int32_t value) { return (vec_s32){0} + value; }
ALWAYS_INLINE vec_s32 load_s32(const int32_t *src) { return (vec_s32)(*(const unaligned_vec_s32 *)src); }
ALWAYS_INLINE void store_s32(int32_t *dst, vec_s32 x) { *(unaligned_vec_s32 *)dst = (unaligned_vec_s32)x; }
ALWAYS_INLINE vec_s32 shift_left(vec_s32 x, vec_s32 shift) { return (vec_s32)((vec_u32)x << (vec_u32)shift); }
#endif

ALWAYS_INLINE vec_s32 max_s32(vec_s32 a, vec_s32 b) { return a - ((a - b) & (a - b) >> 31); }

#ifndef ISA_HAS_INT16_ARITHMETIC
/* Loads int8 values and subtracts `zero_point`. */
ALWAYS_INLINE vec_s32 load_s8_centered(const int8_t *src, int32_t zero_point) { return load_s8(src) - zero_point; }

/* Stores x >> shift, saturated to int8. `shift` must be at least 16. */
ALWAYS_INLINE void store_s8_shifted(int8_t *dst, vec_s32 x, int32_t shift, ptrdiff_t count) {
    store_s8(dst, x >> shift, 0, count);
}
#endif

/* accumulate_sum and accumulate_squares add to `total` the sum, or the sum of squares, of REDUCE_STEP_BYTES int8
 * values. */
#ifndef REDUCE_STEP_BYTES
#define REDUCE_STEP_BYTES 1
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) { return total + *src; }
ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) { return total + *src * *src; }
#endif

ALWAYS_INLINE int32_t sum_bytes(const int8_t *src, int32_t count) {
    int32_t total = 0;
    NO_UNROLL for (const int8_t *end = src + (count & -REDUCE_STEP_BYTES); src != end; src += REDUCE_STEP_BYTES)
        total = accumulate_sum(total, src);
    NO_UNROLL for (count &= REDUCE_STEP_BYTES - 1; count; count--) total += *src++;
    return total;
}

/* Returns the sum of (src[i] - zero_point)^2 over `count` values. */
ALWAYS_INLINE int32_t sum_squares(const int8_t *src, int32_t count, int32_t zero_point) {
    int32_t total = 0, squares = count * zero_point * zero_point;
    NO_UNROLL for (const int8_t *end = src + (count & -REDUCE_STEP_BYTES); src != end; src += REDUCE_STEP_BYTES)
        total = accumulate_sum(total, src), squares = accumulate_squares(squares, src);
    NO_UNROLL for (count &= REDUCE_STEP_BYTES - 1; count; count--, src++) total += *src, squares += *src * *src;
    return squares - 2 * zero_point * total;
}

/* Multiplies `x` by the scale that `multiplier` and `shifts` encode, which are the fields of a packed_multiplier.
 * If `is_scale_unrestricted` is 0, the scale must be below 0.5 and `multiplier` at least 2^30. If it is 1, neither
 * restriction applies, at the cost of a left shift before and after the multiplication. */
ALWAYS_INLINE vec_s32 requantize(vec_s32 x, vec_s32 multiplier, vec_s32 shifts, int is_scale_unrestricted) {
    if (is_scale_unrestricted) x = shift_left(x, GET_PRE_SHIFT(shifts));
    x = doubling_high_mul(x, multiplier, is_scale_unrestricted);
    return rounding_divide_by_pot(is_scale_unrestricted ? shift_left(x, GET_POST_SHIFT(shifts)) : x, shifts);
}

ALWAYS_INLINE vec_s32 requantize_per_tensor(vec_s32 x, packed_multiplier scale, int is_scale_unrestricted) {
    return requantize(x, broadcast_s32(scale.multiplier), broadcast_s32(scale.shifts), is_scale_unrestricted);
}

#ifndef ISA_HAS_STORE_REQUANTIZED
ALWAYS_INLINE void store_s8_requantized(int8_t *dst, vec_s32 x, packed_multiplier scale, int rounding,
                                        int32_t zero_point, ptrdiff_t count) {
    if (rounding == ROUND_BY_MULTIPLY)
        x = doubling_high_mul(doubling_high_mul(x, broadcast_s32(scale.multiplier), 1), broadcast_s32(scale.shifts), 1);
    else x = requantize_per_tensor(x, scale, rounding == ROUND_ANY_SCALE);
    store_s8(dst, x, zero_point, count);
}
#endif

/* The epilogue of a GEMM or convolution: requantize each channel's accumulator, add the output zero point, saturate
 * to int8, and apply the activation's lookup table. */
typedef struct {
    /* For each block of nr output channels: nr biases, nr multipliers, then nr `shifts` words. */
    const int32_t *channel_params;
    /* NULL if the layer has no lookup table. */
    const int8_t *lut;
    int32_t zero_point, rounding;
} channel_epilogue;

/* `rounding` is one of the modes that fixed_point.h describes: ROUND_TWICE, ROUND_ANY_SCALE, or one that the
 * instruction set lists under `rounding_modes` in compiler/isa.py. */
ALWAYS_INLINE vec_s32 requantize_with_mode(vec_s32 accumulators, const int32_t *channel_params, int nr, int rounding) {
    const vec_s32 multiplier = load_s32(channel_params + nr);
    if (rounding == ROUND_ONCE) return doubling_high_mul(accumulators, multiplier, 1);
    const vec_s32 shifts = load_s32(channel_params + 2 * nr);
    if (rounding == ROUND_BY_MULTIPLY)
        return doubling_high_mul(doubling_high_mul(accumulators, multiplier, 1), shifts, 1);
#ifdef ISA_HAS_ROUND_HALF_UP
    if (rounding == ROUND_POSITIVE)
        return divide_by_pot_round_half_up(doubling_high_mul(accumulators, multiplier, 0), shifts);
#endif
    return requantize(accumulators, multiplier, shifts, rounding == ROUND_ANY_SCALE);
}

ALWAYS_INLINE vec_s32 requantize_per_channel(vec_s32 accumulators, const int32_t *channel_params, int nr) {
    return requantize(accumulators, load_s32(channel_params + nr), load_s32(channel_params + 2 * nr),
                      HAS_UNRESTRICTED_SCALE);
}

/* Maps `count` int8 values through `lut`, whose 256 entries are for the inputs -128 to 127. */
#ifndef ISA_HAS_APPLY_LUT
NEVER_INLINE void apply_lut(int8_t *output, const int8_t *input, ptrdiff_t count, const int8_t *lut) {
    lut += 128;
    NO_UNROLL for (; count >= 8; count -= 8, input += 8, output += 8) {
        UNROLL for (int index = 0; index < 8; index++) output[index] = lut[input[index]];
    }
    NO_UNROLL for (; count > 0; count--) *output++ = lut[*input++];
}
#endif

/* Accumulates the products of one tap of a depthwise filter, or of two if `has_second`. */
#ifndef ISA_HAS_ACCUMULATE_TAPS
typedef int8_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    accumulators += load_s8(first) * load_s8(weights);
    return has_second ? accumulators + load_s8(second) * load_s8(weights + LANE_COUNT) : accumulators;
}
#endif

#endif
