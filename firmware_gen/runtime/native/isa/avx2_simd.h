/* The SIMD interface of kernels/simd.h for x86-64 with AVX2. */
#ifndef __AVX2__
#error "This model was generated for a processor with AVX2."
#endif
#include <immintrin.h>

#define LANE_COUNT 8
typedef int32_t vec_s32 __attribute__((vector_size(32)));

ALWAYS_INLINE __m128i load_s8x8(const int8_t *src) { return _mm_loadl_epi64((const __m128i_u *)src); }

ALWAYS_INLINE __m256i load_s8x16_widened(const int8_t *src) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)src));
}

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return (vec_s32)_mm256_cvtepi8_epi32(load_s8x8(src)); }

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    __m256i shifted = (__m256i)(x + zero_point);
    __m128i narrowed = _mm_packs_epi32(_mm256_castsi256_si128(shifted), _mm256_extracti128_si256(shifted, 1));
    uint64_t bytes = (uint64_t)_mm_cvtsi128_si64(_mm_packs_epi16(narrowed, narrowed));
    if (count >= LANE_COUNT) __builtin_memcpy(dst, &bytes, LANE_COUNT);
    else {
        NO_UNROLL for (; count; count--, bytes >>= 8) *dst++ = (int8_t)bytes;
    }
}

/* `is_scale_unrestricted` requests support for multipliers below 2^30. This implementation always supports them. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    (void)is_scale_unrestricted;
    __m256i a = (__m256i)x, b = (__m256i)multiplier, rounding = _mm256_set1_epi64x(1 << 30);
    __m256i even = _mm256_mul_epi32(a, b) + rounding;
    __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64(a, 32), _mm256_srli_epi64(b, 32)) + rounding;
    return (vec_s32)_mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_slli_epi64(odd, 1), 0xaa);
}

ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) {
    return ROUNDING_DIVIDE_BY_POT(x, GET_RIGHT_SHIFT_MINUS_ONE(shifts));
}

ALWAYS_INLINE int32_t sum_lanes(__m256i x) {
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_add_epi32(half, _mm_srli_si128(half, 8));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_srli_si128(half, 4)));
}

#define REDUCE_STEP_BYTES 16
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) {
    return total + sum_lanes(_mm256_madd_epi16(load_s8x16_widened(src), _mm256_set1_epi16(1)));
}

ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    return total + sum_lanes(_mm256_madd_epi16(load_s8x16_widened(src), load_s8x16_widened(src)));
}

/* VPSHUFB indexes only 16 entries, so the 256-entry table is split into 16 rows, and each row is stored XORed with the
 * previous row. Every row is looked up, with an index that decreases by 16 per row. VPSHUFB returns 0 for a negative
 * index, so only the rows up to the input's row contribute. Their XOR telescopes to the original entry of that row.
 * Rows 0 to 7 (negative inputs) and rows 8 to 15 form two independent XOR chains. */
#define ISA_HAS_APPLY_LUT
NEVER_INLINE void apply_lut(int8_t *output, const int8_t *input, ptrdiff_t count, const int8_t *lut) {
    __m256i rows[16];
    UNROLL for (int row = 0; row < 16; row++)
        rows[row] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)lut + row));
    UNROLL for (int row = 15; row > 0; row--) {
        if (row != 8) rows[row] ^= rows[row - 1];
    }
    NO_UNROLL for (; count >= 32; count -= 32, input += 32, output += 32) {
        __m256i upper = _mm256_loadu_si256((const __m256i_u *)input), lower = upper ^ _mm256_set1_epi8(-128),
                result = {0};
        UNROLL for (int row = 0; row < 8; row++) {
            result ^= _mm256_shuffle_epi8(rows[row], lower) ^ _mm256_shuffle_epi8(rows[8 + row], upper);
            lower = _mm256_subs_epi8(lower, _mm256_set1_epi8(16));
            upper = _mm256_subs_epi8(upper, _mm256_set1_epi8(16));
        }
        _mm256_storeu_si256((__m256i_u *)output, result);
    }
    NO_UNROLL for (; count > 0; count--) *output++ = lut[*input++ + 128];
}

/* Accumulates two taps (kernel positions) of a depthwise convolution. The weight layout is [channel][2 taps]. */
#define ISA_HAS_ACCUMULATE_TAPS
typedef int16_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    __m256i pairs = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(load_s8x8(first), load_s8x8(has_second ? second : first)));
    return accumulators + (vec_s32)_mm256_madd_epi16(pairs, _mm256_loadu_si256((const __m256i_u *)weights));
}

/* The number of elements that one accumulate_dot call consumes. */
#define DOT_KR 16
typedef vec_s32 dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    return accumulator +
           (vec_s32)_mm256_madd_epi16(_mm256_loadu_si256((const __m256i_u *)lhs), load_s8x16_widened(rhs));
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return sum_lanes((__m256i)accumulator); }
