/* GEMM for AArch64 cores with SDOT, such as the Cortex-A76. The weight layout is [block][k / 4][channel][4], where k is
 * the reduction dimension and a block is nr consecutive output channels. */
#ifndef __ARM_FEATURE_DOTPROD
#error "This model was generated for a core with Arm's dot product extension."
#endif

/* Multiplies four consecutive inputs of one pixel by their weights. Adds the sums to `register_count` vectors. */
ALWAYS_INLINE void accumulate_k4(int32x4_t *accumulators, const int8_t *input, const int8_t *weights,
                                 int register_count) {
    const int8x8_t x = vld1_s8(input);
    UNROLL for (int index = 0; index < register_count; index++)
        accumulators[index] = vdotq_lane_s32(accumulators[index], vld1q_s8(weights + 16 * index), x, 0);
}

/* Assembler macros for neon_gemm_ukernel.h. That micro-kernel computes a tile of 4 pixels by 16 channels (nr = 16), or
 * 8 pixels by 8 channels (nr = 8), in the accumulators v16-v31. The macro arguments w0-w3, x, y, y0-y3 and a-d are
 * numbers of vector registers.
 *   sdot_group      updates the accumulators a-d with the weights w0-w3. The input is x for a and b, and y for c and d.
 *   sdot_tile       updates the whole tile with one 32-bit lane (four inputs) of each pixel.
 *   sdot_lane_pair  loads weights, and runs sdot_tile on the lane `first`. If k_step is 8, it also runs lane `second`.
 *   step            loads each pixel's inputs into one register of v8-v15, and accumulates `k_step` inputs per pixel.
 */
#define MAX_K_STEP 16
#define STEP_MACROS                                                           \
    ".macro sdot_group lane, w0, w1, w2, w3, x, y, a, b, c, d\n"              \
    "  sdot v\\a\\().4s, v\\w0\\().16b, v\\x\\().4b[\\lane]\n"                \
    "  sdot v\\b\\().4s, v\\w1\\().16b, v\\x\\().4b[\\lane]\n"                \
    "  sdot v\\c\\().4s, v\\w2\\().16b, v\\y\\().4b[\\lane]\n"                \
    "  sdot v\\d\\().4s, v\\w3\\().16b, v\\y\\().4b[\\lane]\n"                \
    ".endm\n"                                                                 \
    ".macro sdot_tile lane, w0, w1, w2, w3, y0, y1, y2, y3\n"                 \
    "  sdot_group \\lane, \\w0, \\w1, \\w2, \\w3, 8, \\y0, 16, 17, 18, 19\n"  \
    "  sdot_group \\lane, \\w0, \\w1, \\w2, \\w3, 9, \\y1, 20, 21, 22, 23\n"  \
    "  sdot_group \\lane, \\w0, \\w1, \\w2, \\w3, 10, \\y2, 24, 25, 26, 27\n" \
    "  sdot_group \\lane, \\w0, \\w1, \\w2, \\w3, 11, \\y3, 28, 29, 30, 31\n" \
    ".endm\n"                                                                 \
    ".macro sdot_lane_pair nr, k_step, first, second\n"                       \
    "  .if \\nr == 16\n"                                                      \
    "    load_weights 16 * \\k_step\n"                                        \
    "    sdot_tile \\first, 0, 1, 2, 3, 8, 9, 10, 11\n"                       \
    "    .if \\k_step == 8\n"                                                 \
    "      sdot_tile \\second, 4, 5, 6, 7, 8, 9, 10, 11\n"                    \
    "    .endif\n"                                                            \
    "  .else\n"                                                               \
    "    load_weights 8 * \\k_step\n"                                         \
    "    sdot_tile \\first, 0, 1, 0, 1, 12, 13, 14, 15\n"                     \
    "    .if \\k_step == 8\n"                                                 \
    "      sdot_tile \\second, 2, 3, 2, 3, 12, 13, 14, 15\n"                  \
    "    .endif\n"                                                            \
    "  .endif\n"                                                              \
    ".endm\n"                                                                 \
    ".macro step nr, k_step\n"                                                \
    "  ldr q8, [x9], #\\k_step\n"                                             \
    "  ldr q9, [x10], #\\k_step\n"                                            \
    "  ldr q10, [x11], #\\k_step\n"                                           \
    "  ldr q11, [x12], #\\k_step\n"                                           \
    "  .if \\nr == 8\n"                                                       \
    "    ldr q12, [x13], #\\k_step\n"                                         \
    "    ldr q13, [x14], #\\k_step\n"                                         \
    "    ldr q14, [x15], #\\k_step\n"                                         \
    "    ldr q15, [x16], #\\k_step\n"                                         \
    "  .endif\n"                                                              \
    "  .if \\k_step == 16\n"                                                  \
    "    sdot_lane_pair \\nr, 8, 0, 1\n"                                      \
    "    sdot_lane_pair \\nr, 8, 2, 3\n"                                      \
    "  .else\n"                                                               \
    "    sdot_lane_pair \\nr, \\k_step, 0, 1\n"                               \
    "  .endif\n"                                                              \
    ".endm\n"
#define PURGE_STEP_MACROS ".irp name, sdot_group, sdot_tile, sdot_lane_pair, step\n .purgem \\name\n .endr\n"

#include "neon_gemm_ukernel.h"
