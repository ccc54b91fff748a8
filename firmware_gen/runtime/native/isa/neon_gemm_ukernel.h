/* The GEMM micro-kernel for AArch64. It computes a tile of mr pixels by nr output channels, either 4 x 16 or 8 x 8,
 * with 64 accumulators in v16 to v31. A block is nr consecutive output channels, and k is the reduction dimension.
 * The micro-kernel is written in assembly because it needs every vector register, and C compilers spill registers
 * that are loaded four at a time.
 *
 * The accumulators form four register groups. A group is four registers, which narrow to one register of int8. With
 * nr = 16, a group holds one pixel. nr = 8 is used only for a layer of one block, in which the outputs of consecutive
 * pixels are adjacent. A group then holds two pixels, and the channel parameters (bias, multiplier and shifts) are
 * stored twice.
 *
 * Pointer registers:
 *   x9-x12   the first input pixel of each of the four groups
 *   x13-x16  the second input pixel of each group, if nr = 8
 *   x17      the weights
 *
 * The including header defines accumulate_k4, MAX_K_STEP, STEP_MACROS and PURGE_STEP_MACROS. */
#include "assembly.h"

/* The number of values of k in one iteration of the loop. It must equal `k_per_iteration` in compiler/isa.py. */
#define K_PER_ITERATION 32

/* `for_groups` invokes an assembler macro once for each register group. `invocation` is that macro's name and leading
 * arguments. The macro gets six more arguments: the group's register numbers (a-d) and input pointers (first, second).
 *
 * `apply_per_channel` applies the instruction `op` to each register of a group. Its second operands are the channel
 * parameters in the vector registers with the numbers param0-param3.
 *
 * `shift_left` shifts every accumulator left. The amount is the byte `byte_index` of the channel's shifts in v4-v7. */
#define TILE_MACROS                                                                            \
    ".macro for_groups invocation:vararg\n"                                                    \
    "  \\invocation 16, 17, 18, 19, x9, x13\n"                                                 \
    "  \\invocation 20, 21, 22, 23, x10, x14\n"                                                \
    "  \\invocation 24, 25, 26, 27, x11, x15\n"                                                \
    "  \\invocation 28, 29, 30, 31, x12, x16\n"                                                \
    ".endm\n"                                                                                  \
    ".macro load_weights bytes:vararg\n"                                                       \
    "  .if \\bytes == 32\n"                                                                    \
    "    ldp q0, q1, [x17], #32\n"                                                             \
    "  .else\n"                                                                                \
    "    ld1 {v0.16b-v3.16b}, [x17], #64\n"                                                    \
    "  .endif\n"                                                                               \
    "  .if \\bytes == 128\n"                                                                   \
    "    ld1 {v4.16b-v7.16b}, [x17], #64\n"                                                    \
    "  .endif\n"                                                                               \
    ".endm\n"                                                                                  \
    ".macro load_biases a, b, c, d, first, second\n"                                           \
    "  ld1 {v\\a\\().4s-v\\d\\().4s}, [%[channel_params]]\n"                                   \
    ".endm\n"                                                                                  \
    ".macro apply_per_channel op, param0, param1, param2, param3, a, b, c, d, first, second\n" \
    "  \\op v\\a\\().4s, v\\a\\().4s, v\\param0\\().4s\n"                                      \
    "  \\op v\\b\\().4s, v\\b\\().4s, v\\param1\\().4s\n"                                      \
    "  \\op v\\c\\().4s, v\\c\\().4s, v\\param2\\().4s\n"                                      \
    "  \\op v\\d\\().4s, v\\d\\().4s, v\\param3\\().4s\n"                                      \
    ".endm\n"                                                                                  \
    ".macro shift_left byte_index\n"                                                           \
    "  ushr v8.4s, v4.4s, #8 * \\byte_index\n"                                                 \
    "  ushr v9.4s, v5.4s, #8 * \\byte_index\n"                                                 \
    "  ushr v10.4s, v6.4s, #8 * \\byte_index\n"                                                \
    "  ushr v11.4s, v7.4s, #8 * \\byte_index\n"                                                \
    "  for_groups apply_per_channel sshl, 8, 9, 10, 11,\n"                                     \
    ".endm\n"                                                                                  \
    ".macro store_group nr, fits_int16, a, b, c, d, first, second\n"                           \
    "  .if \\fits_int16\n"                                                                     \
    "    uzp1 v\\a\\().8h, v\\a\\().8h, v\\b\\().8h\n"                                         \
    "    uzp1 v\\c\\().8h, v\\c\\().8h, v\\d\\().8h\n"                                         \
    "  .else\n"                                                                                \
    "    sqxtn v\\a\\().4h, v\\a\\().4s\n"                                                     \
    "    sqxtn v\\c\\().4h, v\\c\\().4s\n"                                                     \
    "    sqxtn2 v\\a\\().8h, v\\b\\().4s\n"                                                    \
    "    sqxtn2 v\\c\\().8h, v\\d\\().4s\n"                                                    \
    "  .endif\n"                                                                               \
    "  sqadd v\\a\\().8h, v\\a\\().8h, v8.8h\n"                                                \
    "  sqadd v\\c\\().8h, v\\c\\().8h, v8.8h\n"                                                \
    "  add \\first, \\first, %[tile_advance]\n"                                                \
    "  sqxtn v\\a\\().8b, v\\a\\().8h\n"                                                       \
    "  sqxtn2 v\\a\\().16b, v\\c\\().8h\n"                                                     \
    "  .if \\nr == 8\n"                                                                        \
    "    add \\second, \\second, %[tile_advance]\n"                                            \
    "  .endif\n"                                                                               \
    "  st1 {v\\a\\().16b}, [%[output]], %[group_stride]\n"                                     \
    ".endm\n"
#define PURGE_TILE_MACROS                                                                            \
    ".irp name, for_groups, load_weights, load_biases, apply_per_channel, shift_left, store_group\n" \
    ".purgem \\name\n .endr\n"

#define K_STEPS(nr, count)                                                  \
    REPEAT(count / MAX_K_STEP, "step " #nr ", " STRINGIFY(MAX_K_STEP) "\n") \
    IF(count & (MAX_K_STEP - 1) & 8, "step " #nr ", 8\n")                   \
    IF(count & 4, "step " #nr ", 4\n")

#define ALL_ACCS "16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31"
/* SRSHL rounds ties upward. Except with ROUND_POSITIVE (see below), SSRA first makes them round away from zero. */
#define ROUNDING_SHIFT(rounding)                                                                        \
    IF(rounding != ROUND_POSITIVE, FOR_REGISTERS(ALL_ACCS, "ssra v\\reg\\().4s, v\\reg\\().4s, #31\n")) \
    "for_groups apply_per_channel srshl, 4, 5, 6, 7,\n"

/* `rounding` is a mode of fixed_point.h. The default, ROUND_TWICE, is a rounding multiplication and then a rounding
 * right shift. The other modes differ as follows:
 *   ROUND_ANY_SCALE    adds left shifts before and after the multiplication, for scales of 0.5 or more.
 *   ROUND_POSITIVE     rounds ties upward, which is exact if the activation clamps every negative result.
 *   ROUND_ONCE         has no right shift.
 *   ROUND_BY_MULTIPLY  replaces the right shift with a second multiplication. */
#define REQUANTIZE(rounding)                                                                       \
    "ld1 {v0.4s-v3.4s}, [%[multipliers]]\n"                                                        \
    IF(rounding != ROUND_ONCE, "ld1 {v4.4s-v7.4s}, [%[shifts]]\n")                                 \
    IF(rounding == ROUND_ANY_SCALE, "shift_left " STRINGIFY(PRE_SHIFT_BYTE) "\n")                  \
    "for_groups apply_per_channel sqrdmulh, 0, 1, 2, 3,\n"                                         \
    IF(rounding == ROUND_ANY_SCALE, "shift_left " STRINGIFY(POST_SHIFT_BYTE) "\n")                 \
    IF_ELSE(rounding == ROUND_BY_MULTIPLY, "for_groups apply_per_channel sqrdmulh, 4, 5, 6, 7,\n", \
            IF(rounding != ROUND_ONCE, ROUNDING_SHIFT(rounding)))

#define NEXT_PIXEL(pointer, previous) "add " #pointer ", " #previous ", %[input_stride]\n"

/* Computes all full tiles of one block. */
#define TILE_LOOP(nr, has_k_loop, k_remainder, rounding, fits_int16)                           \
    TILE_MACROS STEP_MACROS                                                                    \
    "mov x9, %[input]\n"                                                                       \
    IF_ELSE(nr == 16, NEXT_PIXEL(x10, x9) NEXT_PIXEL(x11, x10) NEXT_PIXEL(x12, x11),           \
            NEXT_PIXEL(x13, x9) NEXT_PIXEL(x10, x13) NEXT_PIXEL(x14, x10) NEXT_PIXEL(x11, x14) \
            NEXT_PIXEL(x15, x11) NEXT_PIXEL(x12, x15) NEXT_PIXEL(x16, x12))                    \
    "1: mov x17, %[weights]\n"                                                                 \
    "for_groups load_biases\n"                                                                 \
    IF(has_k_loop, "2:\n" K_STEPS(nr, K_PER_ITERATION) "cmp x17, %[k_loop_end]\n b.ne 2b\n")   \
    K_STEPS(nr, k_remainder)                                                                   \
    REQUANTIZE(rounding)                                                                       \
    "dup v8.8h, %w[zero_point]\n"                                                              \
    "for_groups store_group " #nr ", " #fits_int16 ",\n"                                       \
    "subs %[tile_count], %[tile_count], #1\n b.ne 1b\n"                                        \
    PURGE_TILE_MACROS PURGE_STEP_MACROS

ALWAYS_INLINE void compute_pixel(const gemm_params *params, const int8_t *input, int8_t *output, int nr) {
    const int8_t *weights = params->weights;
    const int32_t *channel_params = params->epilogue.channel_params, rounding = params->epilogue.rounding;
    NO_UNROLL for (int32_t remaining = params->block_count; remaining;
                   remaining--, channel_params += LANE_COUNT * CHANNEL_WORDS(rounding), output += nr) {
        vec_registers accumulators = {load_s32(channel_params)};
        UNROLL_BY_4 for (int32_t k_index = 0; k_index < params->k; k_index += 4, weights += 4 * nr)
            accumulate_k4(accumulators.registers, input + k_index, weights, nr / 4);
        store_s8(output, requantize_with_mode(accumulators.all, channel_params, LANE_COUNT, rounding),
                 params->epilogue.zero_point, nr);
    }
}

/* Computes the remainder pixels [first, args->pixel_count), which do not fill a tile. */
NEVER_INLINE void compute_remainder_pixels(const gemm_params *params, const gemm_args *args, ptrdiff_t first) {
    NO_UNROLL for (ptrdiff_t pixel = first; pixel < args->pixel_count; pixel++) {
        if (params->nr == 8)
            compute_pixel(params, args->input + pixel * args->input_stride, args->output + pixel * args->output_stride,
                          8);
        else
            compute_pixel(params, args->input + pixel * args->input_stride, args->output + pixel * args->output_stride,
                          16);
    }
}

/* `has_k_loop` is k >= K_PER_ITERATION, and `k_remainder` is k % K_PER_ITERATION. `fits_int16` means that the
 * requantized values can be narrowed to int16 without saturation. */
#define NEON_GEMM_UKERNEL(name, nr, has_k_loop, k_remainder, rounding, fits_int16)                                   \
    NEVER_INLINE void name(const void *task) {                                                                       \
        const gemm_params params = *((const gemm_task *)task)->params;                                               \
        const gemm_args args = *((const gemm_task *)task)->args;                                                     \
        const ptrdiff_t mr = 64 / nr;                                                                                \
        NO_UNROLL for (ptrdiff_t block = 0; block < params.block_count; block++) {                                   \
            const int8_t *weights = params.weights + block * nr * params.k;                                          \
            const int32_t *channel_params =                                                                          \
                params.epilogue.channel_params + block * LANE_COUNT * CHANNEL_WORDS(rounding);                       \
            int8_t *output = args.output + block * nr;                                                               \
            size_t tile_count = (size_t)args.pixel_count / mr;                                                       \
            __asm__ volatile(TILE_LOOP(nr, has_k_loop, k_remainder, rounding, fits_int16)                            \
                             : [output] "+&r"(output), [tile_count] "+&r"(tile_count)                                \
                             : [input] "r"(args.input), [input_stride] "r"(args.input_stride),                       \
                               [weights] "r"(weights), [k_loop_end] "r"(weights + (params.k - k_remainder) * nr),    \
                               [channel_params] "r"(channel_params), [multipliers] "r"(channel_params + LANE_COUNT), \
                               [shifts] "r"(channel_params + 2 * LANE_COUNT),                                        \
                               [zero_point] "r"(params.epilogue.zero_point),                                         \
                               [tile_advance] "r"(mr * args.input_stride - params.k),                                \
                               [group_stride] "r"(nr == 8 ? LANE_COUNT : args.output_stride)                         \
                             : "cc", "memory", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", "x17", "v0",   \
                               "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13",     \
                               "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",   \
                               "v26", "v27", "v28", "v29", "v30", "v31");                                            \
        }                                                                                                            \
    }

ALWAYS_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    const gemm_task task = {params, args};
    const ptrdiff_t tiled_pixel_count = args->pixel_count & (params->nr == 8 ? -8 : -4);
    (void)scratch;
    if (tiled_pixel_count) params->ukernel(&task);
    if (tiled_pixel_count != args->pixel_count) compute_remainder_pixels(params, args, tiled_pixel_count);
}
