/* QUANTIZE from float32 to int8, in integer arithmetic. A 16-bit multiplication yields two adjacent candidates for the
 * result. Comparing the input with the upper candidate's threshold selects between them.
 * `tile_call.length` is the number of elements to convert. */
#include "fixed_point.h"
#include "memory.h"

typedef struct {
    /* For each output from -128 to 127, the smallest float that quantizes to that output. Each float is encoded as an
     * integer that sorts in the same order. */
    const int32_t *thresholds;
    /* (top 16 significand bits * reciprocal) >> (shift - biased exponent) is within 0.25 of input / scale. */
    int32_t reciprocal, shift, output_zero_point;
} quantize_float_params;

/* The lower bound of the right shift (shift - biased exponent). Only a very large input is affected. With the shift at
 * this bound, the magnitude before clamping is still at least 8,192, so the output saturates correctly. */
#define MIN_QUANTIZE_SHIFT 16

/* `bits` is an IEEE 754 float32. `significand` is the top 16 bits of its significand, with the implicit 1. */
ALWAYS_INLINE int8_t quantize_scalar(int32_t bits, quantize_float_params layer) {
    const int32_t sign = bits >> 31, significand = (bits >> 8 & 0x7fff) | 0x8000;
    const int32_t shift = MIN_QUANTIZE_SHIFT + clamp(layer.shift - MIN_QUANTIZE_SHIFT - (bits >> 23 & 255), 0, 15);
    const int32_t lower_index =
        clamp(((significand * layer.reciprocal ^ sign) >> shift) + (layer.output_zero_point + 128), 0, 254);
    return (int8_t)(lower_index - 128 + ((bits ^ (sign & INT32_MAX)) >= layer.thresholds[lower_index + 1]));
}

NEVER_INLINE void quantize_floats(int8_t *restrict output, const aliased_int32 *restrict input, ptrdiff_t count,
                                  quantize_float_params layer) {
    for (ptrdiff_t index = 0; index < count; index++) output[index] = quantize_scalar(input[index], layer);
}

static void run_quantize_float(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    (void)scratch;
    quantize_floats(get_arena_pointer(call->output), (const aliased_int32 *)get_operand_pointer(call->input),
                    call->length, *(const quantize_float_params *)parameters);
}
