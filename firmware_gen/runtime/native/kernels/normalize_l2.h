/* L2_NORMALIZATION over the last axis. `qat train` also uses this operator to export LayerNorm. A call's `length` is
 * the number of vectors, each of `width` elements. */
#include "simd.h"

typedef struct {
    int32_t width, input_zero_point;
} normalize_l2_params;

/* Returns the multiplier 2^7 / sqrt(x). The factor 2^7 converts to the output scale, 1/128. Like TFLite, the function
 * runs five Newton-Raphson iterations in Q3.28. */
ALWAYS_INLINE packed_multiplier compute_inverse_norm(int32_t x) {
    if (x <= 1) return pack_multiplier(INT32_MAX, 7);
    /* x is normalized by an even shift, so that its square root changes by a power of two. */
    int bit_pair_count = (31 - get_bit_length((uint32_t)x)) / 2 - 1;
    int32_t half_x = (((bit_pair_count < 0 ? x >> 2 : x << 2 * bit_pair_count) >> 1) + 1) >> 1, root = 1 << 28;
    UNROLL for (int iteration = 0; iteration < 5; iteration++) {
        /* root = 1.5 * root - half_x * root^3. The factors 64 and 8 convert the products back to Q3.28. */
        int32_t cube = doubling_high_mul_scalar(doubling_high_mul_scalar(root, root), root);
        cube = cube >= 1 << 25 ? INT32_MAX : cube * 64;
        root = (doubling_high_mul_scalar(3 << 27, root) - doubling_high_mul_scalar(half_x, cube)) * 8;
    }
    root = doubling_high_mul_scalar(root, 1518500250); /* sqrt(0.5) */
    return bit_pair_count > 11 ? pack_multiplier(root << (bit_pair_count - 11), 7)
                               : pack_multiplier(root, bit_pair_count - 4);
}

static void run_normalize_l2(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const normalize_l2_params layer = *(const normalize_l2_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->length; remaining;
                   remaining--, input += layer.width, output += layer.width) {
        packed_multiplier scale = compute_inverse_norm(sum_squares(input, layer.width, layer.input_zero_point));
        /* The post-shift field is nonzero only if the scale's exponent is non-negative (see pack_multiplier). Such a
         * scale needs only a left shift (the pre-shift) and a multiplication, so it rounds once. Only a vector with a
         * very large norm takes the `else` branch. */
        if (GET_POST_SHIFT(scale.shifts)) {
            const int16_t pre_factor = (int16_t)(1 << GET_PRE_SHIFT(scale.shifts));
            NO_UNROLL for (int32_t channel = 0; channel < layer.width; channel += LANE_COUNT) {
                vec_s32 x = load_s8_centered(input + channel, layer.input_zero_point) * pre_factor;
                store_s8(output + channel, doubling_high_mul(x, broadcast_s32(scale.multiplier), 1), 0,
                         layer.width - channel);
            }
        } else {
            NO_UNROLL for (int32_t channel = 0; channel < layer.width; channel += LANE_COUNT) {
                vec_s32 x = load_s8_centered(input + channel, layer.input_zero_point);
                store_s8(output + channel, requantize_per_tensor(x, scale, 1), 0, layer.width - channel);
            }
        }
    }
}
