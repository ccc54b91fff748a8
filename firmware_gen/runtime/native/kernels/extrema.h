/* REDUCE_MAX, REDUCE_MIN, ARG_MAX and ARG_MIN. */
#include "reduce.h"

typedef struct {
    /* `width` is the length of a row. Inputs are XORed with `xor_mask`, which is 0 for a maximum and -1 for a minimum.
     * XOR with -1 reverses the order of the values, so the same maximum search finds the minimum. */
    int32_t width, xor_mask;
} extremum_params;

ALWAYS_INLINE int32_t find_first_extremum(const int8_t *input, extremum_params layer) {
    int32_t best_index = 0, best = input[0] ^ layer.xor_mask;
    for (int32_t index = 1; index < layer.width; index++)
        if ((input[index] ^ layer.xor_mask) > best) best = input[index] ^ layer.xor_mask, best_index = index;
    return best_index;
}

/* run_arg_extremum and run_extremum_last_axis reduce the last axis. A call's `length` is the number of rows. */
NEVER_INLINE void run_arg_extremum(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const extremum_params layer = *(const extremum_params *)parameters;
    aliased_int32 *output = (aliased_int32 *)(void *)get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->length; remaining; remaining--, input += layer.width)
        *output++ = find_first_extremum(input, layer);
}

NEVER_INLINE void run_extremum_last_axis(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const extremum_params layer = *(const extremum_params *)parameters;
    const int8_t xor_mask = (int8_t)layer.xor_mask;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    NO_UNROLL for (program_word remaining = call->length; remaining; remaining--, input += layer.width) {
        int8_t best = -128;
        for (int32_t index = 0; index < layer.width; index++)
            best = (int8_t)(input[index] ^ xor_mask) > best ? input[index] ^ xor_mask : best;
        *output++ = best ^ xor_mask;
    }
}

/* Reduces an axis other than the last. Each call merges `row_count` rows into the previous call's partial results. */
NEVER_INLINE void run_extremum_outer_axis(const void *parameters, const void *arguments, int8_t *scratch) {
    const reduce_outer_axis_call *call = arguments;
    const extremum_params layer = *(const extremum_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    const int32_t *partial = get_partial_results(call);
    (void)scratch;
    NO_UNROLL for (int32_t column = 0; column < layer.width; column += LANE_COUNT) {
        vec_s32 best = partial ? load_s32(partial + column) : broadcast_s32(-128);
        const int8_t *src = input + column;
        NO_UNROLL for (program_word remaining = call->row_count; remaining; remaining--, src += layer.width)
            best = max_s32(best, load_s8(src) ^ layer.xor_mask);
        if (call->is_last) store_s8(output + column, best ^ layer.xor_mask, 0, layer.width - column);
        else store_s32((int32_t *)(void *)output + column, best);
    }
}
