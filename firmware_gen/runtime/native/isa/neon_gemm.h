/* GEMM for AArch64 cores without SDOT (Cortex-A53, A72). Pairs of int8 products are summed in int16. Weights are
 * [block][k / 2][channel][2], where a block is the nr output channels that the micro-kernel computes together. */

/* Accumulates four values of k of one pixel into `register_count` registers of accumulators. */
ALWAYS_INLINE void accumulate_k4(int32x4_t *accumulators, const int8_t *input, const int8_t *weights,
                                 int register_count) {
    const int16x8x2_t pairs = vld2q_dup_s16((const int16_t *)(const void *)input);
    const int8x8_t x = vreinterpret_s8_s16(vget_low_s16(pairs.val[0]));
    const int8x8_t y = vreinterpret_s8_s16(vget_low_s16(pairs.val[1]));
    UNROLL for (int index = 0; index < register_count; index++) {
        const int16x8_t first = vmull_s8(x, vld1_s8(weights + 8 * index));
        const int16x8_t second = vmull_s8(y, vld1_s8(weights + 8 * (register_count + index)));
        accumulators[index] = HAS_FULL_RANGE_WEIGHTS ? vpadalq_s16(vpadalq_s16(accumulators[index], first), second)
                                                     : vpadalq_s16(accumulators[index], first + second);
    }
}

/* An input register holds the inputs for two values of k, repeated eight times. A weight register holds the matching
 * weights of eight channels. `multiply_pairs` multiplies the inputs x and y by the weights w and u respectively, and
 * writes v12-v15. `accumulate_pairs` adds v12-v15 to the accumulators a-d. All these arguments are vector register
 * numbers. */
#define PRODUCT_MACROS                                 \
    ".macro multiply_pairs op, x, w, y, u\n"           \
    "  \\op v12.8h, v\\x\\().8b, v\\w\\().8b\n"        \
    "  \\op\\()2 v13.8h, v\\x\\().16b, v\\w\\().16b\n" \
    "  \\op v14.8h, v\\y\\().8b, v\\u\\().8b\n"        \
    "  \\op\\()2 v15.8h, v\\y\\().16b, v\\u\\().16b\n" \
    ".endm\n"                                          \
    ".macro accumulate_pairs a, b, c, d\n"             \
    "  sadalp v\\a\\().4s, v12.8h\n"                   \
    "  sadalp v\\b\\().4s, v13.8h\n"                   \
    "  sadalp v\\c\\().4s, v14.8h\n"                   \
    "  sadalp v\\d\\().4s, v15.8h\n"                   \
    ".endm\n"

/* The sum of two int8 products fits in int16, unless both are -128 * -128. HAS_FULL_RANGE_WEIGHTS means that the
 * model has a weight of -128. MULTIPLY_SECOND_PAIR ends in a `multiply_pairs` call without its register operands. */
#if HAS_FULL_RANGE_WEIGHTS
#define MULTIPLY_SECOND_PAIR "accumulate_pairs \\a, \\b, \\c, \\d\n multiply_pairs smull,"
#else
#define MULTIPLY_SECOND_PAIR "multiply_pairs smlal,"
#endif

/* `group_step` accumulates `k_step` values of k for one register group, and `step` does so for all four groups.
 * A register group is the four accumulator registers a-d. A group covers one pixel if nr is 16, and two otherwise.
 * `first` and `second` hold the input addresses of those pixels.
 * `sum_products` adds the products of four input registers and four weight registers to a-d. Its arguments, including
 * x0 and w0, are vector register numbers.
 * neon_gemm_ukernel.h defines `for_groups` and `load_weights`. */
#define MAX_K_STEP 8
#define STEP_MACROS                                                       \
    PRODUCT_MACROS                                                        \
    ".macro sum_products a, b, c, d, x0, w0, y0, u0, x1, w1, y1, u1\n"    \
    "  multiply_pairs smull, \\x0, \\w0, \\y0, \\u0\n"                    \
    MULTIPLY_SECOND_PAIR " \\x1, \\w1, \\y1, \\u1\n"                      \
    "  accumulate_pairs \\a, \\b, \\c, \\d\n"                             \
    ".endm\n"                                                             \
    ".macro group_step nr, k_step, a, b, c, d, first, second\n"           \
    "  .if \\k_step == 8\n"                                               \
    "    ld4r {v8.8h-v11.8h}, [\\first], #8\n"                            \
    "  .else\n"                                                           \
    "    ld2r {v8.8h, v9.8h}, [\\first], #4\n"                            \
    "  .endif\n"                                                          \
    "  .if \\nr == 16\n"                                                  \
    "    sum_products \\a, \\b, \\c, \\d, 8, 0, 8, 1, 9, 2, 9, 3\n"       \
    "    .if \\k_step == 8\n"                                             \
    "      sum_products \\a, \\b, \\c, \\d, 10, 4, 10, 5, 11, 6, 11, 7\n" \
    "    .endif\n"                                                        \
    "  .elseif \\k_step == 8\n"                                           \
    "    sum_products \\a, \\b, \\a, \\b, 8, 0, 10, 2, 9, 1, 11, 3\n"     \
    "    ld4r {v8.8h-v11.8h}, [\\second], #8\n"                           \
    "    sum_products \\c, \\d, \\c, \\d, 8, 0, 10, 2, 9, 1, 11, 3\n"     \
    "  .else\n"                                                           \
    "    ld2r {v10.8h, v11.8h}, [\\second], #4\n"                         \
    "    sum_products \\a, \\b, \\c, \\d, 8, 0, 10, 0, 9, 1, 11, 1\n"     \
    "  .endif\n"                                                          \
    ".endm\n"                                                             \
    ".macro step nr, k_step\n"                                            \
    "  load_weights \\nr * \\k_step\n"                                    \
    "  for_groups group_step \\nr, \\k_step,\n"                           \
    ".endm\n"
#define PURGE_STEP_MACROS \
    ".irp name, multiply_pairs, accumulate_pairs, sum_products, group_step, step\n .purgem \\name\n .endr\n"

#include "neon_gemm_ukernel.h"
