/* The GEMM micro-kernel for Arm's DSP extension. A tile is mr = 4 pixels by nr = 2 channels, and uses all 14 registers.
 * A block is the two output channels of a tile. The outer loop is over blocks and the inner one over the packed pixels,
 * so each block's weights are read from flash once, and then from the cache.
 *
 * A layer whose accumulators fit in 24 bits has `paired` weights, a form of SIMD within a register (SWAR). Each
 * halfword is then w0 + 256 * w1, where w0 and w1 are the weights of channels 0 and 1. For channel 1, the kernel
 * multiplies by these halfwords without unpacking them, and subtracts channel 0's accumulator at the end.
 *
 * The code of each expansion of DSP_GEMM_UKERNEL is under 1 KiB, the size of an STM32F4's instruction cache. */
#include "assembly.h"

/* The micro-kernel loads this struct with one LDM, and updates a copy on its stack. */
typedef struct {
    /* The parameters and weights of the next block. */
    const int32_t *channel_params;
    const int8_t *weights;
    ptrdiff_t block_bytes;
    const int32_t *packed_input;
    /* The lookup table's entry for the input 0. */
    const int8_t *lut_center;
    const int32_t *packed_input_end;
    int8_t *output;
    ptrdiff_t output_stride;
    /* The byte offset from the end of one block's outputs to the start of the next block's outputs. */
    ptrdiff_t output_rewind;
    const int32_t *channel_params_end;
    int32_t zero_point;
    /* The number of K_STEPs that the first iteration of K_LOOP skips. In the copy on the stack, this field holds the
     * loop's entry address instead. */
    int32_t skipped_steps;
} dsp_gemm_task;

/* Below the copy of the task, the stack frame holds the current block's weights pointer, two biases, two multipliers
 * and two `shifts` words. Each byte of a `shifts` word is one of a channel's requantization shift amounts. */
#define BLOCK_MULTIPLIERS "[sp, #12]"
#define BLOCK_SHIFTS_OFFSET 20
#define BLOCK_SHIFTS "[sp, #" STRINGIFY(BLOCK_SHIFTS_OFFSET) "]"
#define SHIFT_BYTE(channel, byte) "[sp, #" STRINGIFY(BLOCK_SHIFTS_OFFSET + 4 * channel + byte) "]"
#define BLOCK_FRAME_BYTES 28

/* A naked function's assembly cannot take operands, so the field offsets are literals that static assertions check. */
#define TASK_channel_params 0
#define TASK_weights 4
#define TASK_block_bytes 8
#define TASK_packed_input 12
#define TASK_lut_center 16
#define TASK_packed_input_end 20
#define TASK_output 24
#define TASK_output_stride 28
#define TASK_output_rewind 32
#define TASK_channel_params_end 36
#define TASK_zero_point 40
#define TASK_skipped_steps 44
#define ASSERT_TASK_OFFSET(field) STATIC_ASSERT(task_##field, offsetof(dsp_gemm_task, field) == TASK_##field)
ASSERT_TASK_OFFSET(channel_params);
ASSERT_TASK_OFFSET(weights);
ASSERT_TASK_OFFSET(block_bytes);
ASSERT_TASK_OFFSET(packed_input);
ASSERT_TASK_OFFSET(lut_center);
ASSERT_TASK_OFFSET(packed_input_end);
ASSERT_TASK_OFFSET(output);
ASSERT_TASK_OFFSET(output_stride);
ASSERT_TASK_OFFSET(output_rewind);
ASSERT_TASK_OFFSET(channel_params_end);
ASSERT_TASK_OFFSET(zero_point);
ASSERT_TASK_OFFSET(skipped_steps);
STATIC_ASSERT(task_fills_r1_to_r12, sizeof(dsp_gemm_task) == 12 * 4);
#define TASK_FIELD(field) "[sp, #" STRINGIFY(BLOCK_FRAME_BYTES + TASK_##field) "]"

/* One K_STEP accumulates two values of k. r0 points to the packed input and r1 to the weights. The accumulators are r2
 * to r9, in [pixel][channel] order. The parameters acc2 to acc7 name the registers that hold the previous values of
 * r2 to r7. For the first step, these are the biases in r8 and r9. */
#if DUAL_ISSUE
/* A Cortex-M7 dual-issues a load or an SXTB16 with a multiplication, so they are interleaved. */
#define K_STEP(paired, acc2, acc3, acc4, acc5, acc6, acc7)    \
    "ldrd r12, lr, [r0], #16\n"                               \
    "ldr r11, [r1], #4\n"                                     \
    IF(!paired, "sxtb16 r10, r11\nsxtb16 r11, r11, ror #8\n") \
    "smlad r3, r12, r11, " acc3 "\n"                          \
    IF(paired, "sxtb16 r10, r11\n")                           \
    "smlad r5, lr, r11, " acc5 "\n"                           \
    "smlad r2, r12, r10, " acc2 "\n"                          \
    "ldr r12, [r0, #-8]\n"                                    \
    "smlad r4, lr, r10, " acc4 "\n"                           \
    "ldr lr, [r0, #-4]\n"                                     \
    "smlad r6, r12, r10, " acc6 "\n"                          \
    "smlad r7, r12, r11, " acc7 "\n"                          \
    "smlad r9, lr, r11, r9\n"                                 \
    "smlad r8, lr, r10, r8\n"
#else
/* A Cortex-M4 pipelines consecutive LDRs, but not an LDRD, so the LDRs are adjacent. */
#define K_STEP(paired, acc2, acc3, acc4, acc5, acc6, acc7) \
    "ldr r11, [r1], #4\n"                                  \
    "ldr r12, [r0, #8]\n"                                  \
    "ldr lr, [r0, #12]\n"                                  \
    "sxtb16 r10, r11\n"                                    \
    IF(!paired, "sxtb16 r11, r11, ror #8\n")               \
    "smlad r2, r12, r10, " acc2 "\n"                       \
    "smlad r3, r12, r11, " acc3 "\n"                       \
    "smlad r4, lr, r10, " acc4 "\n"                        \
    "smlad r5, lr, r11, " acc5 "\n"                        \
    "ldrd r12, lr, [r0], #16\n"                            \
    "smlad r6, r12, r10, " acc6 "\n"                       \
    "smlad r7, r12, r11, " acc7 "\n"                       \
    "smlad r8, lr, r10, r8\n"                              \
    "smlad r9, lr, r11, r9\n"
#endif
#define FIRST_K_STEP(paired) K_STEP(paired, "r8", "r9", "r8", "r9", "r8", "r9")
#define NEXT_K_STEP(paired) K_STEP(paired, "r2", "r3", "r4", "r5", "r6", "r7")
/* The unroll factor of K_LOOP. As in Duff's device, the first iteration skips some steps if the total number of
 * steps is not a multiple of K_LOOP_STEPS. */
#define K_LOOP_STEPS 11

#define CHANNEL0_ACCS "r2, r4, r6, r8"
#define CHANNEL1_ACCS "r3, r5, r7, r9"
#define ALL_ACCS CHANNEL0_ACCS ", " CHANNEL1_ACCS
/* Subtracts channel 0's accumulators from channel 1's registers, which then hold 256 times channel 1's accumulators. */
#define UNPAIR "subs r3, r2\nsubs r5, r4\nsubs r7, r6\nsub r9, r8\n"

/* The macros below implement requantize_accumulator of dsp_simd.h. They expect the doubled multipliers of channels 0
 * and 1 in r10 and r11. The exception is a paired layer in any mode but ROUND_ONCE: r11 is then not doubled, and
 * channel 1's accumulator is doubled instead.
 *
 * `rounding` is a mode of fixed_point.h. The default, ROUND_TWICE, is a rounding multiplication and then a rounding
 * right shift. The other modes differ as follows:
 *   ROUND_ANY_SCALE    adds left shifts before and after the multiplication, for scales of 0.5 or more.
 *   ROUND_POSITIVE     rounds ties upward, which is exact if the activation clamps every negative result.
 *   ROUND_ONCE         has no right shift.
 *   ROUND_BY_MULTIPLY  replaces the right shift with a second multiplication. */

/* With ROUND_ONCE, BLOCK_SHIFTS holds zero_point and 256 * zero_point + 128. */
#define REQUANTIZE_ONCE(paired)                                                                                       \
    "ldrd r12, lr, " BLOCK_SHIFTS "\n"                                                                                \
    IF(paired, UNPAIR)                                                                                                \
    FOR_REGISTERS(CHANNEL0_ACCS, "smmlar \\reg, \\reg, r10, r12\n")                                                   \
    FOR_REGISTERS(CHANNEL1_ACCS, IF_ELSE(paired, "smmla \\reg, \\reg, r11, lr\n", "smmlar \\reg, \\reg, r11, r12\n")) \
    FOR_REGISTERS(CHANNEL0_ACCS, "ssat \\reg, #8, \\reg\n")                                                           \
    FOR_REGISTERS(CHANNEL1_ACCS, IF_ELSE(paired, "ssat \\reg, #8, \\reg, asr #8\n", "ssat \\reg, #8, \\reg\n"))

/* With ROUND_BY_MULTIPLY, BLOCK_SHIFTS holds twice the multipliers that replace the right shifts. */
#define REQUANTIZE_BY_MULTIPLY(paired)                                                                               \
    "ldrd r12, lr, " BLOCK_SHIFTS "\n"                                                                               \
    "ldr r1, " TASK_FIELD(zero_point) "\n"                                                                           \
    IF(paired, UNPAIR FOR_REGISTERS(CHANNEL1_ACCS, "asrs \\reg, #7\n"))                                              \
    FOR_REGISTERS(CHANNEL0_ACCS, "smmlar \\reg, \\reg, r10, \\reg\n")                                                \
    FOR_REGISTERS(CHANNEL1_ACCS, IF_ELSE(paired, "smmulr \\reg, \\reg, r11\n", "smmlar \\reg, \\reg, r11, \\reg\n")) \
    FOR_REGISTERS(CHANNEL0_ACCS, "smmlar \\reg, \\reg, r12, r1\n")                                                   \
    FOR_REGISTERS(CHANNEL1_ACCS, "smmlar \\reg, \\reg, lr, r1\n")                                                    \
    FOR_REGISTERS(ALL_ACCS, "ssat \\reg, #8, \\reg\n")

#define SHIFT_LEFT(registers, shift) "ldrb r1, " shift "\n" FOR_REGISTERS(registers, "lsl \\reg, \\reg, r1\n")

/* Requantizes one channel's accumulators with a rounding right shift. r12 must hold 2 * zero_point + 1. */
#define REQUANTIZE_CHANNEL(registers, channel, multiplier, rounding)                               \
    IF(rounding == ROUND_ANY_SCALE, SHIFT_LEFT(registers, SHIFT_BYTE(channel, PRE_SHIFT_BYTE)))    \
    "ldrb lr, " SHIFT_BYTE(channel, RIGHT_SHIFT_MINUS_ONE_BYTE) "\n"                               \
    FOR_REGISTERS(registers, "smmlar \\reg, \\reg, " multiplier ", \\reg\n")                       \
    IF(rounding == ROUND_ANY_SCALE, SHIFT_LEFT(registers, SHIFT_BYTE(channel, POST_SHIFT_BYTE)))   \
    IF(rounding != ROUND_POSITIVE, FOR_REGISTERS(registers, "add \\reg, \\reg, \\reg, asr #31\n")) \
    FOR_REGISTERS(registers, "asr \\reg, \\reg, lr\n")                                             \
    FOR_REGISTERS(registers, "add \\reg, r12\n")                                                   \
    FOR_REGISTERS(registers, "ssat \\reg, #8, \\reg, asr #1\n")

/* Requantizes channel 1 of a paired layer. In REQUANTIZE_CHANNEL, the multiplication's addend corrects for the
 * doubled multiplier's overflow into the sign bit. Here the accumulators have eight unused low bits, so the multiplier
 * is not doubled, and the addend can hold the rounding constant. */
#define REQUANTIZE_PAIRED_CHANNEL(rounding)                                  \
    "ldrb lr, " SHIFT_BYTE(1, RIGHT_SHIFT_MINUS_ONE_BYTE) "\n"               \
    UNPAIR                                                                   \
    "lsl r1, r12, lr\n"                                                      \
    IF_ELSE(rounding == ROUND_POSITIVE,                                      \
            "lsl r1, r1, #7\n"                                               \
            "adds r1, #64\n"                                                 \
            FOR_REGISTERS(CHANNEL1_ACCS, "smmla \\reg, \\reg, r11, r1\n")    \
            FOR_REGISTERS(CHANNEL1_ACCS, "asr \\reg, \\reg, lr\n")           \
            FOR_REGISTERS(CHANNEL1_ACCS, "ssat \\reg, #8, \\reg, asr #8\n"), \
            FOR_REGISTERS(CHANNEL1_ACCS, "add r10, r1, \\reg, asr #31\n"     \
                                         "asr \\reg, \\reg, #7\n"            \
                                         "smmlar \\reg, \\reg, r11, r10\n")  \
            FOR_REGISTERS(CHANNEL1_ACCS, "asr \\reg, \\reg, lr\n")           \
            FOR_REGISTERS(CHANNEL1_ACCS, "ssat \\reg, #8, \\reg, asr #1\n")  \
            "ldr r10, " BLOCK_MULTIPLIERS "\n")

#define USES_RIGHT_SHIFT(rounding) ((rounding != ROUND_ONCE) && (rounding != ROUND_BY_MULTIPLY))
#define REQUANTIZE_TWICE(paired, rounding)                                                                      \
    "ldr r12, " TASK_FIELD(zero_point) "\n"                                                                     \
    IF_ELSE(paired, REQUANTIZE_PAIRED_CHANNEL(rounding), REQUANTIZE_CHANNEL(CHANNEL1_ACCS, 1, "r11", rounding)) \
    REQUANTIZE_CHANNEL(CHANNEL0_ACCS, 0, "r10", rounding)

#define STORE_TWO_PIXELS(a0, a1, b0, b1) \
    "bfi " a0 ", " a1 ", #8, #8\n"       \
    "bfi " b0 ", " b1 ", #8, #8\n"       \
    "strh " a0 ", [r1]\n"                \
    "strh " b0 ", [r1, r12]\n"           \
    "add r1, r1, r12, lsl #1\n"

/* Converts `skipped_steps`, in r12, to the address at which each tile enters K_LOOP. */
#define COMPUTE_LOOP_ENTRY                                           \
    "adr.w r0, 3f\n"                                                 \
    "movw lr, #:lower16:((4f - 3f) / " STRINGIFY(K_LOOP_STEPS) ")\n" \
    "mla r12, r12, lr, r0\n"                                         \
    "orr r12, r12, #1\n"
#define K_LOOP(paired)                             \
    "ldr pc, " TASK_FIELD(skipped_steps) "\n"      \
    "3:" REPEAT(K_LOOP_STEPS, NEXT_K_STEP(paired)) \
    "4: ldr r10, " TASK_FIELD(weights) "\n"        \
    "cmp r1, r10\n"                                \
    "bne.w 3b\n"

/* `unrolled_k` is k if the reduction is fully unrolled, or 0 to use K_LOOP. Label 1 starts a block, and label 2 a
 * tile. */
#define DSP_GEMM_UKERNEL(name, unrolled_k, paired, rounding, has_lut)                                \
    NAKED_FUNCTION void name(const void *task IN_REGISTER) {                                         \
        __asm__(".syntax unified\n"                                                                  \
                "push {r4-r11, lr}\n"                                                                \
                "ldm r0, {r1-r12}\n"                                                                 \
                IF(unrolled_k == 0, COMPUTE_LOOP_ENTRY)                                              \
                IF(USES_RIGHT_SHIFT(rounding), "add r11, r11\nadd r11, #1\n")                        \
                "push {r1-r12}\n"                                                                    \
                IF_ELSE(rounding == ROUND_ONCE,                                                      \
                        "lsl r12, r11, #8\nadd r12, #128\npush {r11, r12}\n"                         \
                        "sub sp, #" STRINGIFY(BLOCK_SHIFTS_OFFSET) "\n",                             \
                        "sub sp, #" STRINGIFY(BLOCK_FRAME_BYTES) "\n")                               \
                "1: ldrd r0, r1, " TASK_FIELD(channel_params) "\n"                                   \
                IF_ELSE(rounding == ROUND_ONCE, "ldm r0!, {r2-r5}\n", "ldm r0!, {r2-r7}\n")          \
                "adds r4, r4\n"                                                                      \
                IF(rounding == ROUND_ONCE || !paired, "adds r5, r5\n")                               \
                IF(rounding == ROUND_BY_MULTIPLY, "adds r6, r6\nadds r7, r7\n")                      \
                IF_ELSE(rounding == ROUND_ONCE, "stm sp, {r1-r5}\n", "stm sp, {r1-r7}\n")            \
                "str r0, " TASK_FIELD(channel_params) "\n"                                           \
                "ldrd r2, r0, " TASK_FIELD(block_bytes) "\n"                                         \
                "add r1, r2\n"                                                                       \
                "str r1, " TASK_FIELD(weights) "\n"                                                  \
                ".balign 4\n"                                                                        \
                "2: ldm sp, {r1, r8, r9}\n"                                                          \
                FIRST_K_STEP(paired)                                                                 \
                IF_ELSE(unrolled_k, REPEAT(unrolled_k / 2 - 1, NEXT_K_STEP(paired)), K_LOOP(paired)) \
                "ldrd r10, r11, " BLOCK_MULTIPLIERS "\n"                                             \
                IF(rounding == ROUND_ONCE, REQUANTIZE_ONCE(paired))                                  \
                IF(rounding == ROUND_BY_MULTIPLY, REQUANTIZE_BY_MULTIPLY(paired))                    \
                IF(USES_RIGHT_SHIFT(rounding), REQUANTIZE_TWICE(paired, rounding))                   \
                IF_ELSE(has_lut,                                                                     \
                        "ldrd r1, r10, " TASK_FIELD(lut_center) "\n"                                 \
                        FOR_REGISTERS(ALL_ACCS, "ldrb \\reg, [r1, \\reg]\n"),                        \
                        "ldr r10, " TASK_FIELD(packed_input_end) "\n")                               \
                "ldrd r1, r12, " TASK_FIELD(output) "\n"                                             \
                STORE_TWO_PIXELS("r2", "r3", "r4", "r5") STORE_TWO_PIXELS("r6", "r7", "r8", "r9")    \
                "str r1, " TASK_FIELD(output) "\n"                                                   \
                "cmp r0, r10\n"                                                                      \
                "bne.w 2b\n"                                                                         \
                "ldrd r2, r3, " TASK_FIELD(output_rewind) "\n"                                       \
                "ldr r0, " TASK_FIELD(channel_params) "\n"                                           \
                "add r1, r2\n"                                                                       \
                "str r1, " TASK_FIELD(output) "\n"                                                   \
                "cmp r0, r3\n"                                                                       \
                "bne.w 1b\n"                                                                         \
                "add sp, #" STRINGIFY(BLOCK_FRAME_BYTES + 12 * 4) "\n"                               \
                "pop {r4-r11, pc}\n");                                                               \
    }
