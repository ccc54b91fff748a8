/* The SIMD interface of kernels/simd.h for Arm's DSP extension (Cortex-M4, M7, M33). The four lanes are
 * general-purpose registers. An ISA_HAS_<FUNCTION> macro tells the kernels that this file implements that function, so
 * that they omit their generic version. */
#ifndef __ARM_FEATURE_DSP
#error "This model was generated for a core with Arm's DSP extension."
#elif !defined(__thumb2__)
#error "This model's assembly is Thumb-2. Compile it with -mthumb."
#endif

/* Makes kernels/depthwise.h use an optimization barrier that prevents register spills. */
#define ISA_HAS_FEW_REGISTERS
#define LANE_COUNT 4
typedef int32_t vec_s32 __attribute__((vector_size(16)));

/* Compiles to one load, or to four with -mno-unaligned-access. */
typedef int32_t unaligned_s8x4 __attribute__((aligned(1), may_alias));
ALWAYS_INLINE int32_t load_s8x4(const int8_t *src) { return *(const unaligned_s8x4 *)src; }

/* extend_even_bytes and extend_odd_bytes sign-extend bytes 0 and 2, or bytes 1 and 3, to two halfwords. */
ALWAYS_INLINE int32_t extend_even_bytes(int32_t x) {
    __asm__("sxtb16 %0, %1" : "=r"(x) : "r"(x));
    return x;
}

ALWAYS_INLINE int32_t extend_odd_bytes(int32_t x) {
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(x) : "r"(x));
    return x;
}

/* Returns `accumulator` plus the dot product of `a` and `b`, which each hold two int16 values. */
ALWAYS_INLINE int32_t accumulate_dual_product(int32_t accumulator, int32_t a, int32_t b) {
    __asm__("smlad %0, %1, %2, %3" : "=r"(accumulator) : "r"(a), "r"(b), "r"(accumulator));
    return accumulator;
}

ALWAYS_INLINE int32_t saturate_s8(int32_t x) {
#ifdef __clang__
    /* Unlike inline assembly, this form lets clang fold a preceding constant shift into the SSAT. */
    return clamp(x, -128, 127);
#else
    __asm__("ssat %0, #8, %1" : "=r"(x) : "r"(x));
    return x;
#endif
}

ALWAYS_INLINE vec_s32 load_s8(const int8_t *src) { return (vec_s32){src[0], src[1], src[2], src[3]}; }

ALWAYS_INLINE void store_s8(int8_t *dst, vec_s32 x, int32_t zero_point, ptrdiff_t count) {
    UNROLL for (int lane = 0; lane < LANE_COUNT; lane++)
        if (lane == 0 || count >= LANE_COUNT || count > lane) dst[lane] = (int8_t)saturate_s8(x[lane] + zero_point);
}

/* Returns `accumulator` plus the rounded upper 32 bits of a * b. */
ALWAYS_INLINE int32_t accumulate_high_product(int32_t accumulator, int32_t a, int32_t b) {
    __asm__("smmlar %0, %1, %2, %3" : "=r"(accumulator) : "r"(a), "r"(b), "r"(accumulator));
    return accumulator;
}

/* Returns x * multiplier / 2^31, computed as the upper word of x * (2 * multiplier). If the multiplier is 2^30 or more,
 * doubling it wraps around to 2 * multiplier - 2^32. The upper word is then too small by x, so x is added back. If
 * `is_scale_unrestricted` is set, the multiplier may be below 2^30, so x is added only if the doubling wrapped. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    UNROLL for (int lane = 0; lane < LANE_COUNT; lane++) {
        const int32_t doubled_multiplier = (int32_t)((uint32_t)multiplier[lane] << 1);
        x[lane] = accumulate_high_product(is_scale_unrestricted ? x[lane] & doubled_multiplier >> 31 : x[lane], x[lane],
                                          doubled_multiplier);
    }
    return x;
}

ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) {
    return ROUNDING_DIVIDE_BY_POT(x, GET_RIGHT_SHIFT_MINUS_ONE(shifts));
}

/* Requantizes one accumulator to int8. The parameters of `nr` channels are interleaved: this channel's bias, multiplier
 * and shifts are at indices 0, nr and 2 * nr of `channel_params`. `rounding` is a ROUND_* mode of fixed_point.h. */
ALWAYS_INLINE int32_t requantize_accumulator(int32_t accumulator, const int32_t *channel_params, int nr,
                                             int32_t zero_point, int rounding) {
    const int32_t doubled_multiplier = (int32_t)((uint32_t)channel_params[nr] << 1);
    if (rounding == ROUND_ONCE)
        return saturate_s8(accumulate_high_product(zero_point, accumulator, doubled_multiplier));
    if (rounding == ROUND_BY_MULTIPLY)
        return saturate_s8(
            accumulate_high_product(zero_point, accumulate_high_product(accumulator, accumulator, doubled_multiplier),
                                    2 * channel_params[2 * nr]));
    const uint8_t *shifts = (const uint8_t *)(channel_params + 2 * nr);
    if (rounding == ROUND_ANY_SCALE) accumulator = (int32_t)((uint32_t)accumulator << shifts[PRE_SHIFT_BYTE]);
    accumulator = accumulate_high_product(accumulator, accumulator, doubled_multiplier);
    if (rounding == ROUND_ANY_SCALE) accumulator = (int32_t)((uint32_t)accumulator << shifts[POST_SHIFT_BYTE]);
    if (rounding != ROUND_POSITIVE) accumulator += accumulator >> 31;
    accumulator = (accumulator >> shifts[RIGHT_SHIFT_MINUS_ONE_BYTE]) + (2 * zero_point + 1);
    __asm__("ssat %0, #8, %1, asr #1" : "=r"(accumulator) : "r"(accumulator));
    return accumulator;
}

#define ISA_HAS_STORE_REQUANTIZED
ALWAYS_INLINE void store_s8_requantized(int8_t *dst, vec_s32 x, packed_multiplier scale, int rounding,
                                        int32_t zero_point, ptrdiff_t count) {
    const int32_t channel_params[3] = {0, scale.multiplier, scale.shifts};
    UNROLL for (int lane = 0; lane < LANE_COUNT; lane++)
        if (lane == 0 || count >= LANE_COUNT || count > lane)
            dst[lane] = (int8_t)requantize_accumulator(x[lane], channel_params, 1, zero_point, rounding);
}

#if defined(__ARM_FEATURE_UNALIGNED) && !defined(COPY_UNIT_IS_VECTOR)
#define ISA_HAS_MAX_S8
/* Returns the elementwise int8 maximum. A copy_unit is one 32-bit word here. */
ALWAYS_INLINE copy_unit max_s8(copy_unit a, copy_unit b) {
    copy_unit result;
    __asm__("ssub8 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(result) : "r"(a), "r"(b) : "cc");
    return result;
}
#endif

/* One call of accumulate_sum or accumulate_squares reads this many int8 values. */
#define REDUCE_STEP_BYTES 4
ALWAYS_INLINE int32_t accumulate_sum(int32_t total, const int8_t *src) {
    int32_t bytes = load_s8x4(src);
    return accumulate_dual_product(accumulate_dual_product(total, extend_even_bytes(bytes), 0x10001),
                                   extend_odd_bytes(bytes), 0x10001);
}

ALWAYS_INLINE int32_t accumulate_squares(int32_t total, const int8_t *src) {
    int32_t even = extend_even_bytes(load_s8x4(src)), odd = extend_odd_bytes(load_s8x4(src));
    return accumulate_dual_product(accumulate_dual_product(total, even, even), odd, odd);
}

/* A tap is one (y, x) position of a depthwise filter. `first` and `second` point to the inputs of two taps, and
 * `weights` has the layout [channel][2 taps]. */
#define ISA_HAS_ACCUMULATE_TAPS
typedef int16_t tap_weight;
ALWAYS_INLINE vec_s32 accumulate_taps(vec_s32 accumulators, const int8_t *first, const int8_t *second,
                                      const tap_weight *weights, int has_second) {
    const aliased_int32 *weight_pairs = (const aliased_int32 *)weights;
    int32_t a = load_s8x4(first), b = has_second ? load_s8x4(second) : 0, low = a, high = a >> 16;
    if (has_second) {
        __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(low) : "r"(a), "r"(b));
        __asm__("pkhtb %0, %2, %1, asr #16" : "=r"(high) : "r"(a), "r"(b));
    }
    return (vec_s32){accumulate_dual_product(accumulators[0], extend_even_bytes(low), weight_pairs[0]),
                     accumulate_dual_product(accumulators[1], extend_odd_bytes(low), weight_pairs[1]),
                     accumulate_dual_product(accumulators[2], extend_even_bytes(high), weight_pairs[2]),
                     accumulate_dual_product(accumulators[3], extend_odd_bytes(high), weight_pairs[3])};
}

/* One call of accumulate_dot adds DOT_KR products. `lhs` is packed in the order 0 2 1 3, to match SXTB16. */
#define DOT_KR 4
#define DOT_PACKED_INDEX(index) ((index) >> 1 | ((index) & 1) << 1)
typedef int32_t dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    const aliased_int32 *pairs = (const aliased_int32 *)lhs;
    const int32_t bytes = load_s8x4(rhs);
    return accumulate_dual_product(accumulate_dual_product(accumulator, pairs[0], extend_even_bytes(bytes)), pairs[1],
                                   extend_odd_bytes(bytes));
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return accumulator; }
