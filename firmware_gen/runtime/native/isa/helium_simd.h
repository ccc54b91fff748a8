/* The SIMD interface of kernels/simd.h for Helium (Cortex-M55, M85). */
#ifndef __ARM_FEATURE_MVE
#error "This model was generated for a core with Helium, which needs a float ABI other than soft."
#endif
#include <arm_mve.h>

/* Makes kernels/depthwise.h use an optimization barrier that prevents register spills. */
#define ISA_HAS_FEW_REGISTERS
#define LANE_COUNT 4
typedef int32x4_t vec_s32;

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return vldrbq_s32(src); }

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    x = vaddq_n_s32(x, zero_point);
    int16x8_t narrowed = vqmovnbq_s32(vreinterpretq_s16_s32(x), x);
    x = vreinterpretq_s32_s8(vqmovnbq_s16(vreinterpretq_s8_s16(narrowed), narrowed));
    if (count >= LANE_COUNT) vstrbq_s32(dst, x);
    else vstrbq_p_s32(dst, x, vctp32q((uint32_t)count));
}

/* `is_scale_unrestricted` means that `multiplier` may be below 2^30. This implementation is correct either way. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    (void)is_scale_unrestricted;
    return vqrdmulhq_s32(x, multiplier);
}

/* Divides by a power of two (pot), with ties rounded away from zero. `shifts` encodes the negated shift count. */
ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) { return vrshlq_s32(x + (x >> 31), shifts); }

#define ISA_HAS_ROUND_HALF_UP
ALWAYS_INLINE vec_s32 divide_by_pot_round_half_up(vec_s32 x, vec_s32 shifts) { return vrshlq_s32(x, shifts); }

/* Adds `zero_point` and saturates to int8. The low bytes of the result's halfwords are a[0], b[0], a[1], b[1] and so
 * on. */
ALWAYS_INLINE int16x8_t narrow_interleaved(vec_s32 a, vec_s32 b, int32_t zero_point) {
    int16x8_t narrowed = vqmovntq_s32(vqmovnbq_s32(vreinterpretq_s16_s32(a), a), b);
    narrowed = vqaddq_n_s16(narrowed, (int16_t)zero_point);
    return vreinterpretq_s16_s8(vqmovnbq_s16(vreinterpretq_s8_s16(narrowed), narrowed));
}

#define REDUCE_STEP_BYTES 16
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) { return vaddvaq_s8(total, vldrbq_s8(src)); }

ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    return vmladavaq_s8(total, vldrbq_s8(src), vldrbq_s8(src));
}

#define ISA_HAS_APPLY_LUT
NEVER_INLINE void apply_lut(int8_t *output, const int8_t *input, ptrdiff_t count, const int8_t *lut) {
    NO_UNROLL for (; count >= 16; count -= 16, input += 16, output += 16)
        vstrbq_s8(output, vldrbq_gather_offset_s8(lut, vaddq_n_u8(vldrbq_u8((const uint8_t *)input), 128)));
    NO_UNROLL for (; count > 0; count--) *output++ = lut[*input++ + 128];
}

/* The number of products that one call of accumulate_dot adds. */
#define DOT_KR 8
typedef int32_t dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    return vmladavaq_s16(accumulator, vldrhq_s16((const int16_t *)lhs), vldrbq_s16(rhs));
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return accumulator; }
