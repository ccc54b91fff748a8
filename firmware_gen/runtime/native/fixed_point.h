/* Scalar fixed-point arithmetic, bit-exact with TFLite. It assumes that >> on a negative integer is an arithmetic
 * shift. */
#ifndef FIXED_POINT_H_
#define FIXED_POINT_H_

#include "bytes.h"

/* A quantized multiplier: multiplier / 2^31 times a power of two. `shifts` packs that exponent into four bytes, in
 * the forms that the instruction sets need. */
typedef struct {
    int32_t multiplier, shifts;
} packed_multiplier;

/* Byte indices in `shifts`. The pre-shift and post-shift are left shifts before and after the multiplication. The
 * final right shift is at least 1. A scale that needs no right shift therefore has a right shift of 1 and a post-shift
 * of 1, which cancel out. */
#define NEGATED_RIGHT_SHIFT_BYTE 0
#define RIGHT_SHIFT_MINUS_ONE_BYTE 1
#define PRE_SHIFT_BYTE 2
#define POST_SHIFT_BYTE 3
/* These are macros so that they accept both scalars and vectors. */
#define GET_RIGHT_SHIFT_MINUS_ONE(shifts) ((shifts) >> 8 * RIGHT_SHIFT_MINUS_ONE_BYTE & 255)
#define GET_PRE_SHIFT(shifts) ((shifts) >> 8 * PRE_SHIFT_BYTE & 255)
#define GET_POST_SHIFT(shifts) ((shifts) >> 8 * POST_SHIFT_BYTE)

/* Rounding modes for requantization. For each layer, the model compiler selects the cheapest mode that is bit-exact
 * with TFLite. The modes are macros because assembly uses them too.
 *
 * ROUND_TWICE is TFLite's sequence: a rounding multiplication, then a rounding right shift. */
#define ROUND_TWICE 0
/* ROUND_TWICE with the pre-shift and post-shift, for scales of 0.5 or more. */
#define ROUND_ANY_SCALE 1
/* Rounds ties upward. Valid when the activation clamps every negative result. */
#define ROUND_POSITIVE 2
/* A single rounding multiplication. The channel parameters have no `shifts` word. */
#define ROUND_ONCE 3
/* A second rounding multiplication replaces the right shift. The second multiplier is 2^(31 - right_shift) + 1, and is
 * stored in place of `shifts`. Adding 1 makes ties round away from zero. */
#define ROUND_BY_MULTIPLY 4
/* The number of int32 parameters for each output channel: bias, multiplier and, except with ROUND_ONCE, shifts. */
#define MAX_CHANNEL_WORDS 3
#define CHANNEL_WORDS(rounding) ((rounding) == ROUND_ONCE ? 2 : MAX_CHANNEL_WORDS)

/* Packs a multiplier that is computed at run time. Constant multipliers are packed by
 * compiler/lowering/requantization.py. */
ALWAYS_INLINE packed_multiplier pack_multiplier(int32_t multiplier, int32_t exponent) {
    const int32_t right_shift = exponent < 0 ? -exponent : 1;
    const int32_t left_shifts = exponent < 0 ? 0 : exponent << 8 * PRE_SHIFT_BYTE | 1 << 8 * POST_SHIFT_BYTE;
    packed_multiplier packed = {multiplier, (-right_shift & 255) << 8 * NEGATED_RIGHT_SHIFT_BYTE |
                                                (right_shift - 1) << 8 * RIGHT_SHIFT_MINUS_ONE_BYTE | left_shifts};
    return packed;
}

ALWAYS_INLINE int32_t clamp(int32_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : x; }

#if defined(__GNUC__) && defined(__thumb__) && __ARM_ARCH_ISA_THUMB == 1
#define THUMB_1
#endif

/* Returns a * b / 2^31, with ties rounded upward. */
ALWAYS_INLINE int32_t doubling_high_mul_scalar(int32_t a, int32_t b) {
#ifdef THUMB_1
    /* Thumb-1 has no 32x32 to 64-bit multiplication, so the product is assembled from 16-bit halves. */
    const int32_t a_upper = a >> 16, a_lower = a & 0xffff, b_upper = b >> 16, b_lower = b & 0xffff;
    const int32_t middle = a_lower * b_upper + (int32_t)((uint32_t)a_lower * (uint32_t)b_lower >> 16);
    const int32_t carry = a_upper * b_lower + (middle & 0xffff) + (1 << 14);
    return (int32_t)(2u * (uint32_t)(a_upper * b_upper + (middle >> 16)) + (uint32_t)(carry >> 15));
#else
    return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31);
#endif
}

/* x / 2^(exponent_minus_one + 1), with ties rounded away from zero. Accepts scalars and vectors. */
#define ROUNDING_DIVIDE_BY_POT(x, exponent_minus_one) (((((x) + ((x) >> 31)) >> (exponent_minus_one)) + 1) >> 1)

ALWAYS_INLINE int32_t requantize_scalar(int32_t x, packed_multiplier scale) {
    x = doubling_high_mul_scalar((int32_t)((uint32_t)x << GET_PRE_SHIFT(scale.shifts)), scale.multiplier);
    x = (int32_t)((uint32_t)x << GET_POST_SHIFT(scale.shifts));
    return ROUNDING_DIVIDE_BY_POT(x, GET_RIGHT_SHIFT_MINUS_ONE(scale.shifts));
}

/* The multiplier of an int16 matmul. The matmul's 64-bit accumulators are requantized with a 16-bit multiplier and a
 * single rounding. */
typedef struct {
    int32_t multiplier, shift;
} int16_multiplier;

ALWAYS_INLINE int16_t requantize_to_int16(int64_t accumulator, int16_multiplier scale) {
    return (int16_t)clamp((int32_t)(((accumulator * scale.multiplier >> (scale.shift - 1)) + 1) >> 1), INT16_MIN,
                          INT16_MAX);
}

/* Returns the number of significant bits of `x`, which must not be 0. */
ALWAYS_INLINE int get_bit_length(uint32_t x) {
#ifdef __GNUC__
    return 32 - __builtin_clz(x);
#else
    int length = 0;
    for (; x; x >>= 1) length++;
    return length;
#endif
}

#endif
