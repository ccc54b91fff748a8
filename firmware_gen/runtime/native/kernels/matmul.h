/* BATCH_MATMUL of two activations in row-major order: [rows, k] times [k, n]. */
#ifndef MATMUL_H_
#define MATMUL_H_

#include "simd.h"
#include "matmul_call.h"

typedef struct {
    packed_multiplier scale;
    int32_t k, n, lhs_zero_point, rhs_zero_point, output_zero_point;
} matmul_params;

NEVER_INLINE void run_matmul(const void *parameters, const void *arguments, int8_t *scratch) {
    const matmul_call *call = arguments;
    const matmul_params layer = *(const matmul_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *lhs = get_operand_pointer(call->lhs), *rhs = get_operand_pointer(call->rhs);
    (void)scratch;
    NO_UNROLL for (program_word remaining_rows = call->row_count; remaining_rows;
                   remaining_rows--, lhs += layer.k, output += layer.n) {
        /* The loop below does not subtract rhs_zero_point, so this term corrects for it. */
        int32_t bias = -layer.rhs_zero_point * (sum_bytes(lhs, layer.k) - layer.k * layer.lhs_zero_point);
        NO_UNROLL for (int32_t column = 0; column < layer.n; column += LANE_COUNT) {
            vec_s32 accumulators = broadcast_s32(bias);
            const int8_t *src = rhs + column;
            NO_UNROLL for (const int8_t *x = lhs, *end = lhs + layer.k; x != end; x++, src += layer.n)
                accumulators += load_s8(src) * (int16_t)(*x - layer.lhs_zero_point);
            store_s8(output + column, requantize_per_tensor(accumulators, layer.scale, 1), layer.output_zero_point,
                     layer.n - column);
        }
    }
}

/* int16 tensors have no zero point. */
typedef struct {
    int16_multiplier int16_scale;
    int32_t k, n;
} matmul_int16_params;

NEVER_INLINE void run_matmul_int16(const void *parameters, const void *arguments, int8_t *scratch) {
    const matmul_call *call = arguments;
    const matmul_int16_params layer = *(const matmul_int16_params *)parameters;
    aliased_int16 *output = (aliased_int16 *)get_arena_pointer(call->output);
    const aliased_int16 *lhs = (const aliased_int16 *)get_operand_pointer(call->lhs),
                        *rhs = (const aliased_int16 *)get_operand_pointer(call->rhs);
    (void)scratch;
    for (program_word remaining_rows = call->row_count; remaining_rows; remaining_rows--, lhs += layer.k) {
        for (int32_t column = 0; column < layer.n; column++) {
            int64_t accumulator = 0;
            for (int32_t index = 0; index < layer.k; index++) accumulator += lhs[index] * rhs[index * layer.n + column];
            *output++ = requantize_to_int16(accumulator, layer.int16_scale);
        }
    }
}

#endif
