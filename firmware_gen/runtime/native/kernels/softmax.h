/* SOFTMAX over the last axis, from int8 to int8 or int16. `tile_call.length` is the number of rows to normalize. */
#ifndef SOFTMAX_H_
#define SOFTMAX_H_

#include "fixed_point.h"
#include "memory.h"

/* If the output is int16 and a row has at least this many elements, the kernel first builds a lookup table for that
 * row in the scratch buffer. The table holds the outputs for up to 256 input values. */
#define SOFTMAX_LUT_THRESHOLD 384

typedef struct {
    /* The exponential in Q0.31, indexed by an input's distance below the maximum of its row. */
    const int32_t *exponentials;
    int32_t width, output_bits;
    /* The scale and zero points of an int16 QUANTIZE that is fused after the softmax. The multiplier is 0 if there is
     * none. */
    packed_multiplier quantize_scale;
    int32_t input_zero_point, output_zero_point;
} softmax_params;

/* Returns 1 / x in Q0.31, for x in [1, 2) in unsigned Q1.31. Like TFLite, it runs three Newton-Raphson iterations in
 * Q2.29. */
ALWAYS_INLINE int32_t compute_reciprocal(uint32_t x) {
    /* The initial estimate is 48/17 - 32/17 * half_x. */
    int32_t half_x = (int32_t)(x >> 1), estimate = 1515870810 + doubling_high_mul_scalar(half_x, -1010580540);
    for (int iteration = 0; iteration < 3; iteration++)
        estimate += 4 * doubling_high_mul_scalar(estimate, (1 << 29) - doubling_high_mul_scalar(half_x, estimate));
    return estimate >= 1 << 30 ? INT32_MAX : 2 * estimate;
}

/* Returns the output for an input that is `distance` below the maximum of its row. The reciprocal of the row's sum is
 * `inverse_sum` times a power of two. `shift` applies both that power of two and the output scale. */
ALWAYS_INLINE int32_t compute_softmax_value(const softmax_params *layer, int32_t distance, int32_t inverse_sum,
                                            int shift) {
    const int32_t half_range = 1 << (layer->output_bits - 1);
    int32_t result = ((doubling_high_mul_scalar(inverse_sum, layer->exponentials[distance]) >> shift) + 1) >> 1;
    result = clamp(result - half_range, -half_range, half_range - 1);
    if (!HAS_INT16_SOFTMAX || !layer->quantize_scale.multiplier) return result;
    return clamp(requantize_scalar(result - layer->input_zero_point, layer->quantize_scale) + layer->output_zero_point,
                 INT16_MIN, INT16_MAX);
}

/* Returns the sum of the row's exponentials in Q12.19, and stores the row's maximum in `max_input_out`. */
ALWAYS_INLINE uint32_t sum_exponentials(const int8_t *input, int32_t width, const int32_t *exponentials,
                                        int8_t *max_input_out) {
    int8_t max_input = -128;
    uint32_t total = 0;
    for (int32_t index = 0; index < width; index++) max_input = input[index] > max_input ? input[index] : max_input;
    for (int32_t index = 0; index < width; index++)
        total += ((uint32_t)exponentials[max_input - input[index]] + 2048) >> 12;
    *max_input_out = max_input;
    return total;
}

NEVER_INLINE void run_softmax(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const softmax_params layer = *(const softmax_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    for (program_word remaining = call->length; remaining;
         remaining--, input += layer.width, output += layer.width * layer.output_bits / 8) {
        int8_t max_input;
        const uint32_t total = sum_exponentials(input, layer.width, layer.exponentials, &max_input);
        int total_bits = get_bit_length(total), shift = clamp(total_bits + 10 - layer.output_bits, 0, 31);
        int32_t inverse_sum = compute_reciprocal(total << (32 - total_bits));
        if (!HAS_INT16_SOFTMAX || layer.output_bits == 8) {
            for (int32_t index = 0; index < layer.width; index++)
                output[index] = (int8_t)compute_softmax_value(&layer, max_input - input[index], inverse_sum, shift);
        } else if (layer.width < SOFTMAX_LUT_THRESHOLD) {
            for (int32_t index = 0; index < layer.width; index++)
                ((aliased_int16 *)output)[index] =
                    (int16_t)compute_softmax_value(&layer, max_input - input[index], inverse_sum, shift);
        } else {
            aliased_int16 *lut = (aliased_int16 *)scratch + 128;
            for (int32_t x = -128; x <= max_input; x++)
                lut[x] = (int16_t)compute_softmax_value(&layer, max_input - x, inverse_sum, shift);
            for (int32_t index = 0; index < layer.width; index++) ((aliased_int16 *)output)[index] = lut[input[index]];
        }
    }
}

#endif
