/* The PRELU and DIV kernels, which share their call arguments. In PRELU, `a` is the input and `b` holds the slopes. In
 * DIV, `a` is the dividend and `b` the divisor. A position is one pixel or token, with all its channels. */
#include "simd.h"

typedef struct {
    program_word output, a, b, position_count;
} operand_pair_call;

typedef struct {
    /* `b_stride` is in bytes, between consecutive positions. It is 0 if b is broadcast over the positions. */
    int32_t channels, b_stride, a_zero_point, b_zero_point, output_zero_point;
} operand_pair_params;

typedef struct {
    operand_pair_params operands;
    /* The scales for non-negative inputs, and for the products of negative inputs with their slopes. */
    packed_multiplier positive_scale, negative_scale;
    /* The precomputed output for each non-negative value of input - a_zero_point. */
    const int8_t *positive_lut;
} prelu_params;

#if defined(COPY_UNIT_IS_VECTOR) && LANE_COUNT > 1
ALWAYS_INLINE vec_s32 select_s32(vec_s32 mask, vec_s32 if_set, vec_s32 if_clear) {
    return if_clear ^ ((if_clear ^ if_set) & mask);
}

ALWAYS_INLINE void compute_prelu_position(const prelu_params *layer, int8_t *output, const int8_t *input,
                                          const int8_t *slopes) {
    const operand_pair_params *operands = &layer->operands;
    NO_UNROLL for (int32_t channel = 0; channel < operands->channels; channel += LANE_COUNT) {
        const vec_s32 x = load_s8_centered(input + channel, operands->a_zero_point), is_negative = x >> 31;
        const vec_s32 product =
            select_s32(is_negative, x * load_s8_centered(slopes + channel, operands->b_zero_point), x);
        const vec_s32 multiplier = select_s32(is_negative, broadcast_s32(layer->negative_scale.multiplier),
                                              broadcast_s32(layer->positive_scale.multiplier));
        const vec_s32 shifts = select_s32(is_negative, broadcast_s32(layer->negative_scale.shifts),
                                          broadcast_s32(layer->positive_scale.shifts));
        store_s8(output + channel, requantize(product, multiplier, shifts, 1), operands->output_zero_point,
                 operands->channels - channel);
    }
}
#else
/* Without SIMD, a branch is cheaper than a masked select. It also lets non-negative inputs use `positive_lut`. */
ALWAYS_INLINE void compute_prelu_position(const prelu_params *layer, int8_t *output, const int8_t *input,
                                          const int8_t *slopes) {
    const operand_pair_params *operands = &layer->operands;
    NO_UNROLL for (int32_t channel = 0; channel < operands->channels; channel++) {
        const int32_t x = input[channel] - operands->a_zero_point;
        if (x >= 0) {
            output[channel] = layer->positive_lut[x];
        } else {
            const int32_t result =
                requantize_scalar(x * (slopes[channel] - operands->b_zero_point), layer->negative_scale);
            output[channel] = (int8_t)clamp(result + operands->output_zero_point, -128, 127);
        }
    }
}
#endif

NEVER_INLINE void run_prelu(const void *parameters, const void *arguments, int8_t *scratch) {
    const operand_pair_call *call = arguments;
    const prelu_params layer = *(const prelu_params *)parameters;
    const operand_pair_params operands = layer.operands;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->a), *slopes = get_operand_pointer(call->b);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->position_count; remaining;
                   remaining--, output += operands.channels, input += operands.channels, slopes += operands.b_stride)
        compute_prelu_position(&layer, output, input, slopes);
}

typedef struct {
    operand_pair_params operands;
    /* Indexed by the divisor's magnitude: 1 / m in Q0.31, where m is that magnitude normalized to [1, 2). */
    const int32_t *reciprocals;
    /* The lookup table to apply to the output, or NULL. */
    const int8_t *lut;
    int32_t multiplier, exponent;
} div_params;

/* Returns a / b in the output scale. Like TFLite, it shifts `a` left by the number of redundant sign bits in `a`
 * (`headroom`), and then multiplies by the reciprocal of `b`. */
ALWAYS_INLINE int32_t compute_quotient(const div_params *layer, int32_t a, int32_t b) {
    if (b < 0) a = -a, b = -b;
    const int headroom = 32 - get_bit_length((uint32_t)(a ^ a >> 31) << 1 | 1);
    const int shift = get_bit_length((uint32_t)b | 1) - 1 + headroom - layer->exponent;
    const int32_t unscaled = doubling_high_mul_scalar((int32_t)((uint32_t)a << headroom), layer->reciprocals[b]);
    const int32_t scaled = doubling_high_mul_scalar(unscaled, layer->multiplier);
    return ROUNDING_DIVIDE_BY_POT(scaled, shift - 1);
}

NEVER_INLINE void run_div(const void *parameters, const void *arguments, int8_t *scratch) {
    const operand_pair_call *call = arguments;
    const div_params *layer = parameters;
    const operand_pair_params operands = layer->operands;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *a = get_operand_pointer(call->a), *b = get_operand_pointer(call->b);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->position_count; remaining;
                   remaining--, output += operands.channels, a += operands.channels, b += operands.b_stride) {
        NO_UNROLL for (int32_t channel = 0; channel < operands.channels; channel++) {
            const int32_t result =
                clamp(compute_quotient(layer, a[channel] - operands.a_zero_point, b[channel] - operands.b_zero_point),
                      -256, 256);
            output[channel] = (int8_t)clamp(result + operands.output_zero_point, -128, 127);
        }
        if (layer->lut) apply_lut(output, output, operands.channels, layer->lut);
    }
}
