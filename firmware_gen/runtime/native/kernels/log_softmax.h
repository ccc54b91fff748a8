/* LOG_SOFTMAX over the last axis. The output has scale 1/16 and zero point 127. `tile_call.length` is the number of
 * rows to compute, and each row has `width` elements. */
#include "softmax.h"

typedef struct {
    /* Both tables are indexed by the row's maximum minus the input. `exponents` holds the argument of exp() in Q5.26,
     * and `exponentials` holds its result in Q0.31. */
    const int32_t *exponents, *exponentials;
    int32_t width;
} log_softmax_params;

ALWAYS_INLINE int32_t shift_left_saturating(int32_t x, int shift) {
    return x > INT32_MAX >> shift ? INT32_MAX : x << shift;
}

/* Returns ln(x) in Q5.26, for x >= 1 in Q12.19. Like TFLite, it splits x into a power of two and a mantissa, and
 * approximates the mantissa's logarithm by a rational function of q = 2 * (mantissa - 2^(-1/4)). */
ALWAYS_INLINE int32_t compute_log(int32_t x) {
    /* ln(2), 2^(-1/2) and 2^(-1/4), in Q0.31. */
    enum { LOG_2 = 1488522236, SQRT_HALF = 1518500250, SQRT_SQRT_HALF = 1805811301 };
    /* The rational function's coefficients in Q0.31. With r = 2^(1/4), they are 11r/240, r/20, 2/r - r and r/4. */
    enum {
        NUMERATOR_CUBIC = 117049297,
        DENOMINATOR_QUADRATIC = 127690142,
        DENOMINATOR_CONSTANT = 1057819769,
        DENOMINATOR_LINEAR = 638450708
    };
    const int headroom = 31 - get_bit_length((uint32_t)x),
              scaled_headroom = 31 - get_bit_length((uint32_t)doubling_high_mul_scalar(x, SQRT_HALF));
    const int32_t scaled_mantissa = shift_left_saturating(doubling_high_mul_scalar(x << headroom, SQRT_HALF), 1);
    const int32_t mantissa = clamp(shift_left_saturating(x, scaled_headroom), 0, scaled_mantissa);
    /* The exponent is a multiple of 1/4. */
    const int32_t base2_exponent =
        clamp(4 * (11 - headroom) + 1, 4 * (12 - scaled_headroom) - 1, INT32_MAX) * (1 << 23);
    const int32_t mean = (int32_t)(((uint32_t)mantissa + SQRT_SQRT_HALF + 1) >> 1);
    const int32_t q = 2 * (mantissa - SQRT_SQRT_HALF), q_squared = doubling_high_mul_scalar(q, q);
    const int32_t numerator = doubling_high_mul_scalar(q, mantissa) +
                              doubling_high_mul_scalar(doubling_high_mul_scalar(q, q_squared), NUMERATOR_CUBIC);
    const int32_t series = DENOMINATOR_CONSTANT + q + doubling_high_mul_scalar(q_squared, DENOMINATOR_QUADRATIC);
    const int32_t denominator =
        doubling_high_mul_scalar(mean, series) + doubling_high_mul_scalar(q, DENOMINATOR_LINEAR);
    const int32_t ratio = doubling_high_mul_scalar(ROUNDING_DIVIDE_BY_POT(numerator, 5),
                                                   compute_reciprocal((uint32_t)denominator + 0x80000000u));
    return 2 * (doubling_high_mul_scalar(base2_exponent, LOG_2) + ratio);
}

static void run_log_softmax(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const log_softmax_params layer = *(const log_softmax_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    for (program_word remaining = call->length; remaining; remaining--, input += layer.width, output += layer.width) {
        int8_t max_input;
        const int32_t log_total =
            compute_log((int32_t)sum_exponentials(input, layer.width, layer.exponentials, &max_input));
        for (int32_t index = 0; index < layer.width; index++) {
            const int32_t exponent = layer.exponents[max_input - input[index]] - log_total;
            /* Dividing by 2^22 converts Q5.26 to the output scale of 1/16. The macro's argument is 22 - 1. */
            output[index] = (int8_t)clamp(ROUNDING_DIVIDE_BY_POT(exponent, 21) + 127, -128, 127);
        }
    }
}
