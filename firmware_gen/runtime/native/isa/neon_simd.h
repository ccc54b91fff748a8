/* The SIMD interface of kernels/simd.h for AArch64 NEON. A vector is four registers of int32, which narrow to one
 * register of int8. */
#ifndef __aarch64__
#error "This model was generated for a 64-bit Arm core."
#endif

#define LANE_COUNT 16
#include "neon_common.h"

ALWAYS_INLINE vec_s32 widen_s16(int16x8_t low, int16x8_t high) {
    return (vec_registers){.registers = {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low),
                                         vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)}}
        .all;
}

ALWAYS_INLINE vec_s32 accumulate_s16(vec_s32 accumulators, int16x8_t low, int16x8_t high) {
    vec_registers parts = {accumulators + widen_s16(low, high)};
    /* Prevents the optimizer from adding the int16 terms to each other first, which takes more instructions. */
    UNROLL for (int index = 0; index < 4; index++) __asm__("" : "+w"(parts.registers[index]));
    return parts.all;
}

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) {
    int8x16_t bytes = vld1q_s8(src);
    return widen_s16(vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
}

ALWAYS_INLINE void store_s8_narrowed(int8_t *dst, int16x8_t low, int16x8_t high, ptrdiff_t count) {
    int8x16_t bytes = vqmovn_high_s16(vqmovn_s16(low), high);
    if (count >= LANE_COUNT) vst1q_s8(dst, bytes);
    else if (count == 8) vst1_s8(dst, vget_low_s8(bytes));
    else {
        NO_UNROLL for (; count; count--, bytes = vextq_s8(bytes, bytes, 1)) *dst++ = vgetq_lane_s8(bytes, 0);
    }
}

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    vec_registers parts = {x};
    int16x8_t zero_points = vdupq_n_s16((int16_t)zero_point);
    int16x8_t low = vqmovn_high_s32(vqmovn_s32(parts.registers[0]), parts.registers[1]);
    int16x8_t high = vqmovn_high_s32(vqmovn_s32(parts.registers[2]), parts.registers[3]);
    store_s8_narrowed(dst, vqaddq_s16(low, zero_points), vqaddq_s16(high, zero_points), count);
}

/* load_s8_centered and store_s8_shifted compute in int16, which needs half as many registers and instructions as
 * int32. */
#define ISA_HAS_INT16_ARITHMETIC
ALWAYS_INLINE vec_s32 load_s8_centered(const int8_t *src, int32_t zero_point) {
    int8x16_t bytes = vld1q_s8(src), zero_points = vdupq_n_s8((int8_t)zero_point);
    return widen_s16(vsubl_s8(vget_low_s8(bytes), vget_low_s8(zero_points)), vsubl_high_s8(bytes, zero_points));
}

ALWAYS_INLINE void store_s8_shifted(int8_t *dst, vec_s32 x, int32_t shift, ptrdiff_t count) {
    vec_registers parts = {x};
    int16x8_t shifts = vdupq_n_s16((int16_t)(16 - shift)), upper[2];
    UNROLL for (int index = 0; index < 2; index++)
        upper[index] = vuzp2q_s16(vreinterpretq_s16_s32(parts.registers[2 * index]),
                                  vreinterpretq_s16_s32(parts.registers[2 * index + 1]));
    store_s8_narrowed(dst, vshlq_s16(upper[0], shifts), vshlq_s16(upper[1], shifts), count);
}

/* Like store_s8. `fits_int16` means that the model compiler has proved that `x` fits in int16, so narrowing need not
 * saturate. */
ALWAYS_INLINE void store_s8_bounded(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count, int fits_int16) {
    const vec_registers parts = {x};
    int16x8_t narrowed[2];
    UNROLL for (int index = 0; index < 2; index++)
        narrowed[index] = vuzp1q_s16(vreinterpretq_s16_s32(parts.registers[2 * index]),
                                     vreinterpretq_s16_s32(parts.registers[2 * index + 1]));
    const int16x8_t zero_points = vdupq_n_s16((int16_t)zero_point);
    if (fits_int16)
        store_s8_narrowed(dst, vqaddq_s16(narrowed[0], zero_points), vqaddq_s16(narrowed[1], zero_points), count);
    else store_s8(dst, x, zero_point, count);
}

#define REDUCE_STEP_BYTES 16
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) { return total + vaddlvq_s8(vld1q_s8(src)); }

ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    int8x16_t x = vld1q_s8(src);
    uint16x8_t squares = vreinterpretq_u16_s16(vmlal_high_s8(vmull_s8(vget_low_s8(x), vget_low_s8(x)), x, x));
    return total + (int32_t)vaddlvq_u16(squares);
}

/* TBL indexes 64 bytes. For each quarter of the table, the XOR moves that quarter's inputs to the indices 0 to 63. */
ALWAYS_INLINE int8x16_t apply_lut_vector(const int8x16x4_t quarters[4], int8x16_t bytes) {
    uint8x16_t x = vreinterpretq_u8_s8(bytes);
    int8x16_t result = vqtbx4q_s8(vqtbl4q_s8(quarters[2], x), quarters[3], x ^ 0x40);
    return vqtbx4q_s8(vqtbx4q_s8(result, quarters[0], x ^ 0x80), quarters[1], x ^ 0xc0);
}

#define ISA_HAS_APPLY_LUT
NEVER_INLINE void apply_lut(int8_t *output, const int8_t *input, ptrdiff_t count, const int8_t *lut) {
    int8x16x4_t quarters[4];
    UNROLL for (int index = 0; index < 4; index++) quarters[index] = vld1q_s8_x4(lut + 64 * index);
    NO_UNROLL for (const int8_t *end = input + (count & -128); input != end;) {
        UNROLL for (int half = 0; half < 2; half++, input += 64, output += 64) {
            int8x16x4_t x = vld1q_s8_x4(input);
            UNROLL for (int index = 0; index < 4; index++) x.val[index] = apply_lut_vector(quarters, x.val[index]);
            vst1q_s8_x4(output, x);
        }
    }
    NO_UNROLL for (count &= 127; count >= 16; count -= 16, input += 16, output += 16)
        vst1q_s8(output, apply_lut_vector(quarters, vld1q_s8(input)));
    NO_UNROLL for (; count > 0; count--) *output++ = lut[*input++ + 128];
}

/* accumulate_taps adds the int8 products of two taps (positions of a depthwise filter) in int16. That sum overflows
 * only if both products are -128 * -128, so the function is defined only for a model with no weight of -128. */
#if !HAS_FULL_RANGE_WEIGHTS
#define ISA_HAS_ACCUMULATE_TAPS
typedef int8_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    int8x16_t x = vld1q_s8(first), tap_weights = vld1q_s8(weights);
    int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(tap_weights)), high = vmull_high_s8(x, tap_weights);
    if (has_second) {
        x = vld1q_s8(second), tap_weights = vld1q_s8(weights + LANE_COUNT);
        low = vmlal_s8(low, vget_low_s8(x), vget_low_s8(tap_weights)), high = vmlal_high_s8(high, x, tap_weights);
    }
    return accumulate_s16(accumulators, low, high);
}
#endif

/* The number of products that one call of accumulate_dot adds. */
#define DOT_KR 8
typedef int32x4_t dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    int16x8_t a = vld1q_s16((const int16_t *)lhs), b = vmovl_s8(vld1_s8(rhs));
    return vmlal_high_s16(vmlal_s16(accumulator, vget_low_s16(a), vget_low_s16(b)), a, b);
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return vaddvq_s32(accumulator); }
