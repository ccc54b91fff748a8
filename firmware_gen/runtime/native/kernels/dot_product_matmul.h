/* BATCH_MATMUL of two activations, as dot products: [rows, k] times a transposed int8 right-hand side, [n, k].
 * Each load of the right-hand side serves DOT_MR left-hand rows. The left-hand side and the output are both int8 or
 * both int16. */
#include "simd.h"
#include "matmul_call.h"

/* accumulate_dot adds DOT_KR products to an accumulator, and reduce_dot returns its total. The instruction set's header
 * (ISA_SIMD) may replace these scalar versions. */
#ifndef DOT_KR
#define DOT_KR 1
typedef int32_t dot_accumulator;
ALWAYS_INLINE dot_accumulator accumulate_dot(dot_accumulator accumulator, const aliased_int16 *lhs, const int8_t *rhs) {
    return accumulator + *lhs * *rhs;
}
ALWAYS_INLINE int32_t reduce_dot(dot_accumulator accumulator) { return accumulator; }
#endif
/* Maps an index within a group of DOT_KR left-hand values to the index where accumulate_dot expects that value. */
#ifndef DOT_PACKED_INDEX
#define DOT_PACKED_INDEX(index) (index)
#endif

#define DOT_MR 4
/* The number of output columns that are requantized together. */
#define DOT_NR 16
/* The maximum number of int16 x int8 products that are summed in int32. This limit prevents overflow. */
#define MAX_INT16_DOT_TERMS 256

typedef struct {
    packed_multiplier scale;
    int16_multiplier int16_scale;
    int32_t k, n, lhs_zero_point, rhs_zero_point, output_zero_point;
    /* In an int16 matmul, the int16 value of the right-hand side is (rhs - rhs_zero_point) * rhs_factor. */
    int32_t rhs_factor;
} matmul_dot_params;

/* Packs DOT_MR rows as int16, interleaved in groups of DOT_KR values and padded with zeros. If `row_count` is less than
 * DOT_MR, the last row is repeated. Stores each row's sum in `row_sums`. The caller uses the sums to correct for the
 * right-hand zero point. */
ALWAYS_INLINE void pack_lhs_s16(const matmul_dot_params *layer, aliased_int16 *packed_lhs, int64_t *row_sums,
                                const int8_t *lhs, int32_t row_count, int is_int16) {
    const int32_t k = layer->k, zero_point = layer->lhs_zero_point;
    for (int32_t row = 0; row < DOT_MR; row++, lhs += row < row_count ? k << is_int16 : 0) {
        aliased_int16 *dst = packed_lhs + row * DOT_KR;
        int32_t k_index = 0;
        row_sums[row] = 0;
        NO_UNROLL for (; k_index < k; k_index += DOT_KR, dst += DOT_MR * DOT_KR) {
            int32_t sum = 0;
            for (int index = 0; index < DOT_KR; index++) {
                int32_t value = 0;
                if (k_index + index < k)
                    value =
                        is_int16 ? ((const aliased_int16 *)lhs)[k_index + index] : lhs[k_index + index] - zero_point;
                sum += dst[DOT_PACKED_INDEX(index)] = (int16_t)value;
            }
            row_sums[row] += sum;
        }
    }
}

/* Computes the dot product of each packed row with `count` values of `rhs`, and stores it in totals[row * DOT_NR]. */
NEVER_INLINE void compute_column_dots(int32_t *totals, const aliased_int16 *packed_lhs, const int8_t *rhs,
                                      int32_t count) {
    dot_accumulator accumulators[DOT_MR] = {0};
    UNROLL_BY_4 for (uint32_t iterations = ((uint32_t)count + DOT_KR - 1) / DOT_KR; iterations;
                     iterations--, rhs += DOT_KR, packed_lhs += DOT_MR * DOT_KR) {
        UNROLL for (int row = 0; row < DOT_MR; row++)
            accumulators[row] = accumulate_dot(accumulators[row], packed_lhs + row * DOT_KR, rhs);
    }
    UNROLL for (int row = 0; row < DOT_MR; row++) totals[row * DOT_NR] = reduce_dot(accumulators[row]);
}

NEVER_INLINE void run_matmul_dot(const void *parameters, const void *arguments, int8_t *scratch) {
    const matmul_call *call = arguments;
    const matmul_dot_params layer = *(const matmul_dot_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *lhs = get_operand_pointer(call->lhs);
    int32_t totals[DOT_MR * DOT_NR] = {0};
    int64_t row_sums[DOT_MR];
    for (int32_t remaining_rows = (int32_t)call->row_count; remaining_rows > 0; remaining_rows -= DOT_MR) {
        const int8_t *rhs = get_operand_pointer(call->rhs);
        const int32_t valid_rows = remaining_rows < DOT_MR ? remaining_rows : DOT_MR;
        pack_lhs_s16(&layer, (aliased_int16 *)scratch, row_sums, lhs, remaining_rows, 0);
        NO_UNROLL for (int32_t column = 0; column < layer.n; column += DOT_NR) {
            const int32_t count = clamp(layer.n - column, 0, DOT_NR);
            NO_UNROLL for (int32_t index = 0; index < count; index++, rhs += layer.k)
                compute_column_dots(totals + index, (const aliased_int16 *)scratch, rhs, layer.k);
            NO_UNROLL for (int32_t row = 0; row < valid_rows; row++) {
                const int32_t bias = -layer.rhs_zero_point * (int32_t)row_sums[row];
                NO_UNROLL for (int32_t index = 0; index < count; index += LANE_COUNT)
                    store_s8(output + row * layer.n + column + index,
                             requantize_per_tensor(load_s32(totals + row * DOT_NR + index) + bias, layer.scale, 1),
                             layer.output_zero_point, count - index);
            }
        }
        if (remaining_rows > DOT_MR) lhs += DOT_MR * layer.k, output += DOT_MR * layer.n;
    }
}

NEVER_INLINE void run_matmul_dot_int16(const void *parameters, const void *arguments, int8_t *scratch) {
    const matmul_call *call = arguments;
    const matmul_dot_params layer = *(const matmul_dot_params *)parameters;
    aliased_int16 *output = (aliased_int16 *)get_arena_pointer(call->output);
    const int8_t *lhs = get_operand_pointer(call->lhs);
    int32_t partial_totals[DOT_MR * DOT_NR];
    int64_t row_sums[DOT_MR], totals[DOT_MR];
    for (int32_t remaining_rows = (int32_t)call->row_count; remaining_rows > 0; remaining_rows -= DOT_MR) {
        const int8_t *rhs = get_operand_pointer(call->rhs);
        const int32_t valid_rows = remaining_rows < DOT_MR ? remaining_rows : DOT_MR;
        pack_lhs_s16(&layer, (aliased_int16 *)scratch, row_sums, lhs, remaining_rows, 1);
        NO_UNROLL for (int32_t column = 0; column < layer.n; column++, rhs += layer.k) {
            for (int row = 0; row < DOT_MR; row++) totals[row] = -layer.rhs_zero_point * row_sums[row];
            NO_UNROLL for (int32_t k_index = 0; k_index < layer.k; k_index += MAX_INT16_DOT_TERMS) {
                compute_column_dots(partial_totals, (const aliased_int16 *)scratch + DOT_MR * k_index, rhs + k_index,
                                    clamp(layer.k - k_index, 0, MAX_INT16_DOT_TERMS));
                for (int row = 0; row < DOT_MR; row++) totals[row] += partial_totals[row * DOT_NR];
            }
            NO_UNROLL for (int32_t row = 0; row < valid_rows; row++)
                output[row * layer.n + column] = requantize_to_int16(totals[row] * layer.rhs_factor, layer.int16_scale);
        }
        if (remaining_rows > DOT_MR) lhs += 2 * DOT_MR * layer.k, output += DOT_MR * layer.n;
    }
}
