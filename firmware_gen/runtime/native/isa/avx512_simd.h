/* The SIMD interface of kernels/simd.h for x86-64 with AVX-512 VNNI. */
#if !defined(__AVX512VNNI__) || !defined(__AVX512BW__) || !defined(__AVX512VL__)
#error "This model was generated for a processor with AVX-512 VNNI."
#endif
#include <immintrin.h>

#define LANE_COUNT 16
typedef int32_t vec_s32 __attribute__((vector_size(64)));

ALWAYS_INLINE __m128i load_s8x16(const int8_t *src) { return _mm_loadu_si128((const __m128i_u *)src); }

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return (vec_s32)_mm512_cvtepi8_epi32(load_s8x16(src)); }

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    __m128i bytes = _mm512_cvtsepi32_epi8((__m512i)(x + zero_point));
    if (count >= LANE_COUNT) _mm_storeu_si128((__m128i_u *)dst, bytes);
    else _mm_mask_storeu_epi8(dst, (__mmask16)((1u << count) - 1), bytes);
}

/* Callers set `is_scale_unrestricted` if `multiplier` may be below 2^30. This implementation is exact for any
 * multiplier, so it ignores the flag. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    (void)is_scale_unrestricted;
    __m512i a = (__m512i)x, b = (__m512i)multiplier, rounding = _mm512_set1_epi64(1 << 30);
    __m512i even = _mm512_mul_epi32(a, b) + rounding;
    __m512i odd = _mm512_mul_epi32(_mm512_srli_epi64(a, 32), _mm512_srli_epi64(b, 32)) + rounding;
    return (vec_s32)_mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 31), _mm512_slli_epi64(odd, 1));
}

ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) {
    return ROUNDING_DIVIDE_BY_POT(x, GET_RIGHT_SHIFT_MINUS_ONE(shifts));
}

#define REDUCE_STEP_BYTES 16
ALWAYS_INLINE int32_t sum_s32x4(__m128i x) {
    x = _mm_add_epi32(x, _mm_srli_si128(x, 8));
    return _mm_cvtsi128_si32(_mm_add_epi32(x, _mm_srli_si128(x, 4)));
}

ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) {
    return total + sum_s32x4(_mm_dpbusd_epi32(_mm_setzero_si128(), _mm_set1_epi8(1), load_s8x16(src)));
}

/* VPDPBUSD multiplies unsigned by signed bytes. |x| fits an unsigned byte and -|x| fits a signed one, even for
 * x = -128. Their product is -x^2. */
ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    __m128i magnitudes = _mm_abs_epi8(load_s8x16(src)), zero = _mm_setzero_si128();
    return total - sum_s32x4(_mm_dpbusd_epi32(zero, magnitudes, _mm_sub_epi8(zero, magnitudes)));
}

/* A byte permutation would need AVX-512 VBMI, so the table is indexed as 128 16-bit words of two entries each. */
#define ISA_HAS_APPLY_LUT
NEVER_INLINE void apply_lut(int8_t *output, const int8_t *input, ptrdiff_t count, const int8_t *lut) {
    __m512i quarters[4];
    UNROLL for (int index = 0; index < 4; index++) quarters[index] = _mm512_loadu_si512(lut + 64 * index);
    NO_UNROLL for (; count > 0; count -= 32, input += 32, output += 32) {
        const __mmask32 valid_mask = count >= 32 ? ~0u : (1u << count) - 1;
        const __m256i bytes = _mm256_maskz_loadu_epi8(valid_mask, input);
        const __m512i x = _mm512_cvtepi8_epi16(bytes), indices = _mm512_srli_epi16(x, 1);
        const __m512i pairs = _mm512_mask_blend_epi16(_mm256_movepi8_mask(bytes),
                                                      _mm512_permutex2var_epi16(quarters[2], indices, quarters[3]),
                                                      _mm512_permutex2var_epi16(quarters[0], indices, quarters[1]));
        const __mmask32 is_odd = _mm512_test_epi16_mask(x, _mm512_set1_epi16(1));
        _mm256_mask_storeu_epi8(output, valid_mask,
                                _mm512_cvtepi16_epi8(_mm512_mask_srli_epi16(pairs, is_odd, pairs, 8)));
    }
}

/* A tap is one (y, x) position of a depthwise filter. Weights are [channel][2 taps]. Each tap's weight is moved to
 * the low half of its lane, and the high half is zeroed. */
#define ISA_HAS_ACCUMULATE_TAPS
typedef int16_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    const __m512i pairs = _mm512_loadu_si512(weights);
    vec_s32 products = (vec_s32)_mm512_madd_epi16((__m512i)load_s8(first), (__m512i)((vec_s32)pairs & 0xffff));
    if (has_second)
        products =
            (vec_s32)_mm512_dpwssd_epi32((__m512i)products, (__m512i)load_s8(second), _mm512_srli_epi32(pairs, 16));
    return accumulators + products;
}

/* The number of products that one call of accumulate_dot adds. */
#define DOT_KR 16
typedef int32_t dot_accumulator __attribute__((vector_size(32)));
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    __m256i widened = _mm256_cvtepi8_epi16(load_s8x16(rhs));
    return accumulator + (dot_accumulator)_mm256_madd_epi16(_mm256_loadu_si256((const __m256i_u *)lhs), widened);
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) {
    return sum_s32x4(
        _mm_add_epi32(_mm256_castsi256_si128((__m256i)accumulator), _mm256_extracti128_si256((__m256i)accumulator, 1)));
}
