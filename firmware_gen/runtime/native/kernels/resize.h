/* RESIZE_NEAREST_NEIGHBOR and RESIZE_BILINEAR. A call computes one output row from `top_row` and, unless
 * `bottom_weight` is 0, from `bottom_row`. */
#include "simd.h"

/* Interpolation weights are fixed-point numbers with this many fraction bits. */
#define RESIZE_FRACTION_BITS 10
#define RESIZE_ONE (1 << RESIZE_FRACTION_BITS)

typedef struct {
    program_word output, top_row, bottom_row, bottom_weight;
} resize_call;

typedef struct {
    /* Two values for each output column: the index of the input column to its left, and the interpolation weight of
     * the input column to its right. */
    const int32_t *columns;
    int32_t output_width, channels;
} resize_params;

NEVER_INLINE void run_resize_nearest(const void *parameters, const void *arguments, int8_t *scratch) {
    const resize_call *call = arguments;
    const resize_params layer = *(const resize_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *row = get_operand_pointer(call->top_row);
    (void)scratch;
    NO_UNROLL for (int32_t x = 0; x < layer.output_width; x++, output += layer.channels)
        copy_bytes_xor(output, row + layer.columns[2 * x] * layer.channels, layer.channels, 0);
}

NEVER_INLINE void run_resize_bilinear(const void *parameters, const void *arguments, int8_t *scratch) {
    const resize_call *call = arguments;
    const resize_params layer = *(const resize_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *top_row = get_operand_pointer(call->top_row),
                 *bottom_row = call->bottom_row == NULL_OFFSET ? top_row : get_operand_pointer(call->bottom_row);
    /* `top`, `bottom`, `left` and `right` are the interpolation weights. */
    const int32_t bottom = (int32_t)call->bottom_weight, top = RESIZE_ONE - bottom;
    (void)scratch;
    NO_UNROLL for (int32_t x = 0; x < layer.output_width; x++, output += layer.channels) {
        const int32_t right = layer.columns[2 * x + 1], left = RESIZE_ONE - right;
        const ptrdiff_t left_offset = layer.columns[2 * x] * layer.channels,
                        right_offset = right ? left_offset + layer.channels : left_offset;
        NO_UNROLL for (int32_t channel = 0; channel < layer.channels; channel += LANE_COUNT) {
            vec_s32 accumulators = load_s8(top_row + left_offset + channel) * (top * left) +
                                   load_s8(top_row + right_offset + channel) * (top * right);
            accumulators += load_s8(bottom_row + left_offset + channel) * (bottom * left) +
                            load_s8(bottom_row + right_offset + channel) * (bottom * right);
            store_s8(output + channel, ROUNDING_DIVIDE_BY_POT(accumulators, 2 * RESIZE_FRACTION_BITS - 1), 0,
                     layer.channels - channel);
        }
    }
}
