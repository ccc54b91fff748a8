/* SUM and MEAN, which differ only in their scale. */
#ifndef REDUCE_H_
#define REDUCE_H_

#include "simd.h"

typedef struct {
    packed_multiplier scale;
    /* `width` is the length of an input row. `bias` subtracts the input zero point from every term of a sum. */
    int32_t width, bias, output_zero_point;
} reduce_params;

/* Reduces the last axis. `call->length` is the number of input rows, each of which gives one output. */
NEVER_INLINE void run_sum_last_axis(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const reduce_params layer = *(const reduce_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->length; remaining; remaining--, input += layer.width) {
        int32_t result = requantize_scalar(sum_bytes(input, layer.width) + layer.bias, layer.scale);
        *output++ = (int8_t)clamp(result + layer.output_zero_point, -128, 127);
    }
}

/* `output` receives int32 partial results or, if `is_last`, the int8 result. `partial_results` is the previous
 * call's output, or NULL_OFFSET in the first call. */
typedef struct {
    program_word output, partial_results, input, row_count, is_last;
} reduce_outer_axis_call;

ALWAYS_INLINE const int32_t *get_partial_results(const reduce_outer_axis_call *call) {
    return call->partial_results == NULL_OFFSET
               ? NULL
               : (const int32_t *)(const void *)get_arena_pointer(call->partial_results);
}

/* Reduces an outer axis incrementally, `row_count` rows in each call, so that the whole input need not be in memory. */
NEVER_INLINE void run_sum_outer_axis(const void *parameters, const void *arguments, int8_t *scratch) {
    const reduce_outer_axis_call *call = arguments;
    const reduce_params layer = *(const reduce_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    const int32_t *partial = get_partial_results(call);
    (void)scratch;
    NO_UNROLL for (int32_t column = 0; column < layer.width; column += LANE_COUNT) {
        vec_s32 accumulators = partial ? load_s32(partial + column) : broadcast_s32(layer.bias);
        const int8_t *src = input + column;
        NO_UNROLL for (program_word remaining = call->row_count; remaining; remaining--, src += layer.width)
            accumulators += load_s8(src);
        if (call->is_last)
            store_s8(output + column, requantize_per_tensor(accumulators, layer.scale, 1), layer.output_zero_point,
                     layer.width - column);
        else store_s32((int32_t *)(void *)output + column, accumulators);
    }
}

#endif
