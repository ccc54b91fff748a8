/* The SIMD interface of kernels/simd.h for 32-bit NEON. 32-bit NEON has half as many registers as AArch64, so a
 * vec_s32 is only two Q registers. Its eight int32 lanes narrow to one D register of int8.
 *
 * Each ISA_HAS_* macro selects a code path in the kernels, usually a function of this file instead of a generic one. */
#ifndef __ARM_NEON
#error "This model was generated for an Arm core with NEON. GCC needs -mfpu=neon to use it."
#endif

#define LANE_COUNT 8
#define ISA_HAS_FEW_REGISTERS
#include "neon_common.h"

ALWAYS_INLINE vec_s32 widen_s16(int16x8_t x) {
    return (vec_registers){.registers = {vmovl_s16(vget_low_s16(x)), vmovl_s16(vget_high_s16(x))}}.all;
}

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return widen_s16(vmovl_s8(vld1_s8(src))); }

ALWAYS_INLINE void store_s8_narrowed(int8_t *dst, int16x8_t x, ptrdiff_t count) {
    int8x8_t bytes = vqmovn_s16(x);
    if (count >= LANE_COUNT) vst1_s8(dst, bytes);
    else {
        NO_UNROLL for (; count; count--, bytes = vext_s8(bytes, bytes, 1)) vst1_lane_s8(dst++, bytes, 0);
    }
}

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    vec_registers parts = {x};
    int16x8_t narrowed = vcombine_s16(vqmovn_s32(parts.registers[0]), vqmovn_s32(parts.registers[1]));
    store_s8_narrowed(dst, vqaddq_s16(narrowed, vdupq_n_s16((int16_t)zero_point)), count);
}

#define ISA_HAS_INT16_ARITHMETIC
ALWAYS_INLINE vec_s32 load_s8_centered(const int8_t *src, int32_t zero_point) {
    return widen_s16(vsubl_s8(vld1_s8(src), vdup_n_s8((int8_t)zero_point)));
}

ALWAYS_INLINE void store_s8_shifted(int8_t *dst, vec_s32 x, int32_t shift, ptrdiff_t count) {
    vec_registers parts = {x};
    int16x8_t upper = vcombine_s16(vshrn_n_s32(parts.registers[0], 16), vshrn_n_s32(parts.registers[1], 16));
    store_s8_narrowed(dst, vshlq_s16(upper, vdupq_n_s16((int16_t)(16 - shift))), count);
}

ALWAYS_INLINE int32_t sum_lanes(int32x4_t x) {
    int32x2_t halves = vadd_s32(vget_low_s32(x), vget_high_s32(x));
    return vget_lane_s32(vpadd_s32(halves, halves), 0);
}

/* One call of accumulate_sum or accumulate_squares reads this many int8 values. */
#define REDUCE_STEP_BYTES 16
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) {
    return total + sum_lanes(vpaddlq_s16(vpaddlq_s8(vld1q_s8(src))));
}

ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    int8x8_t low = vld1_s8(src), high = vld1_s8(src + 8);
    return total + sum_lanes(vpadalq_s16(vpaddlq_s16(vmull_s8(low, low)), vmull_s8(high, high)));
}

/* accumulate_taps adds the products of one or two taps, which are (y, x) positions of a depthwise filter. The sum of
 * two int8 products fits in int16 unless a weight is -128. HAS_FULL_RANGE_WEIGHTS is set if there is such a weight. */
#if !HAS_FULL_RANGE_WEIGHTS
#define ISA_HAS_ACCUMULATE_TAPS
typedef int8_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    int16x8_t products = vmull_s8(vld1_s8(first), vld1_s8(weights));
    if (has_second) products = vmlal_s8(products, vld1_s8(second), vld1_s8(weights + LANE_COUNT));
    return accumulators + widen_s16(products);
}
#endif

/* One call of accumulate_dot adds DOT_KR products. */
#define DOT_KR 8
typedef int32x4_t dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    int16x8_t a = vld1q_s16((const int16_t *)lhs), b = vmovl_s8(vld1_s8(rhs));
    return vmlal_s16(vmlal_s16(accumulator, vget_low_s16(a), vget_low_s16(b)), vget_high_s16(a), vget_high_s16(b));
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return sum_lanes(accumulator); }
