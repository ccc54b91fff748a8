/* GEMM for Arm's DSP extension. The input is packed into scratch as int16. The micro-kernel in dsp_gemm_ukernel.h then
 * computes tiles of four pixels, and a matrix-vector (GEMV) micro-kernel computes the remaining pixels.
 *
 * k is the reduction dimension, and a block is two consecutive output channels. Weights are [block][k][2 channels].
 * Each four consecutive values of k are in the order 0 2 1 3, because SXTB16 unpacks the input's even bytes and then
 * its odd bytes. If `paired` is set, each halfword is w0 + 256 * w1, where w0 and w1 are the weights of the block's two
 * channels. The kernel then multiplies by the whole halfword instead of unpacking w1, and recovers the second channel's
 * sum afterward, by subtracting the first channel's sum and dividing by 256. */
#include "dsp_gemm_ukernel.h"

/* Fills `packed_input` up to `end` with tiles of four pixels: each pair of values of k takes four words, one for each
 * pixel.
 *
 * The micro-kernel loads the first two of those words with an LDRD that also advances its pointer. On a single-issue
 * core (DUAL_ISSUE is 0), that LDRD runs after the load of the other two words. For such a core, the pixels are stored
 * in the order 2 3 0 1, so that pixels 0 and 1 are still loaded first. */
#ifdef __ARM_FEATURE_UNALIGNED
#define LOAD_PIXELS(first, second, third, fourth) \
    "ldr " second ", [r1, r2]\n"                  \
    "ldr " third ", [r1, r2, lsl #1]\n"           \
    "ldr " fourth ", [r1, r12]\n"                 \
    "ldr " first ", [r1], #4\n"

NAKED_FUNCTION void pack_input_s16(int32_t *packed_input IN_REGISTER, const int8_t *input IN_REGISTER,
                                   ptrdiff_t stride IN_REGISTER, int32_t k IN_REGISTER,
                                   const int32_t *end IN_REGISTER) {
    __asm__(".syntax unified\n"
            "push {r4-r11, lr}\n"
            "add r12, r2, r2, lsl #1\n"
            "1: add lr, r1, r3\n"
            "2:" IF_ELSE(DUAL_ISSUE, LOAD_PIXELS("r8", "r9", "r10", "r11"), LOAD_PIXELS("r10", "r11", "r8", "r9"))
            "sxtb16 r4, r8\nsxtb16 r5, r9\nsxtb16 r6, r10\nsxtb16 r7, r11\n"
            FOR_REGISTERS("r8, r9, r10, r11", "sxtb16 \\reg, \\reg, ror #8\n")
            "stm r0!, {r4-r11}\n"
            "cmp r1, lr\n"
            "bne 2b\n"
            "ldr r4, [sp, #36]\n"
            "subs r1, r3\n"
            "add r1, r1, r2, lsl #2\n"
            "cmp r0, r4\n"
            "bne 1b\n"
            "pop {r4-r11, pc}\n");
}
#else
/* The fallback for -mno-unaligned-access. */
NEVER_INLINE void pack_input_s16(int32_t *packed_input, const int8_t *input, ptrdiff_t stride, int32_t k,
                                 const int32_t *end) {
    for (; packed_input != end; input += 4 * stride) {
        for (int32_t k_index = 0; k_index < k; k_index += 4, packed_input += 8) {
            UNROLL for (int slot = 0; slot < 4; slot++) {
                const int32_t bytes = load_s8x4(input + k_index + (DUAL_ISSUE ? slot : (slot + 2) % 4) * stride);
                packed_input[slot] = extend_even_bytes(bytes), packed_input[4 + slot] = extend_odd_bytes(bytes);
            }
        }
    }
}
#endif

/* GEMV_BLOCK_K<n> accumulates n values of k for one block, and GEMV_K<n> does so for two blocks. `pair` and `next_pair`
 * are registers that each hold two int16 inputs. */
#define GEMV_BLOCK_K4(paired, weights, first_acc, second_acc, pair, next_pair) \
    "ldm " weights "!, {r10, r11}\n"                                           \
    GEMV_BLOCK_K2(paired, "r10", first_acc, second_acc, pair)                  \
    GEMV_BLOCK_K2(paired, "r11", first_acc, second_acc, next_pair)
#define GEMV_BLOCK_K2(paired, weight_word, first_acc, second_acc, pair) \
    "sxtb16 r12, " weight_word "\n"                                     \
    IF(!paired, "sxtb16 " weight_word ", " weight_word ", ror #8\n")    \
    "smlad " second_acc ", " pair ", " weight_word ", " second_acc "\n" \
    "smlad " first_acc ", " pair ", r12, " first_acc "\n"
#define GEMV_K4(paired, pair, next_pair) \
    GEMV_BLOCK_K4(paired, "r1", "r2", "r3", pair, next_pair) GEMV_BLOCK_K4(paired, "lr", "r4", "r5", pair, next_pair)
#define GEMV_K8(paired) "ldm r0!, {r6-r9}\n" GEMV_K4(paired, "r6", "r7") GEMV_K4(paired, "r8", "r9")

/* The assembly copies this struct to its stack, and depends on the order of the fields. */
typedef struct {
    const int32_t *packed_input;
    /* The end of the first k % 32 inputs, which are consumed 4 at a time. The rest are consumed 32 at a time. */
    const int32_t *k_remainder_end;
    const int32_t *packed_input_end;
    ptrdiff_t block_bytes;
    int32_t *accumulators;
    const int32_t *accumulators_end;
} dsp_gemv_args;
STATIC_ASSERT(gemv_args_fill_r2_to_r7, sizeof(dsp_gemv_args) == 6 * 4);

/* Defines a function that multiplies one packed pixel by several blocks of weights, two blocks at a time. An odd
 * last block is computed twice. r0 points to the pixel. r1 and lr each point to the weights of one block.
 * Label 1 starts a pair of blocks, the loop at label 2 consumes 4 values of k per iteration, the loop at label 4
 * consumes 32, and label 5 stores the accumulators. */
#define GEMV_ACCUMULATE_FUNCTION(name, paired)                                                           \
    NAKED_FUNCTION void name(const dsp_gemv_args *args IN_REGISTER, const int8_t *weights IN_REGISTER) { \
        __asm__(".syntax unified\n"                                                                      \
                "push {r4-r11, lr}\n"                                                                    \
                "ldm r0, {r2-r7}\n"                                                                      \
                "push {r2-r7}\n"                                                                         \
                "1: ldm sp, {r0, r6, r7, r8, r9, r10}\n"                                                 \
                "adds r9, #8\n"                                                                          \
                "cmp r9, r10\n"                                                                          \
                "ite ne\n"                                                                               \
                "addne lr, r1, r8\n"                                                                     \
                "moveq lr, r1\n"                                                                         \
                FOR_REGISTERS("r2, r3, r4, r5", "movs \\reg, #0\n")                                      \
                "cmp r0, r6\n"                                                                           \
                "beq 4f\n"                                                                               \
                "2: ldm r0!, {r8, r9}\n"                                                                 \
                GEMV_K4(paired, "r8", "r9")                                                              \
                "cmp r0, r6\n"                                                                           \
                "bne 2b\n"                                                                               \
                "cmp r0, r7\n"                                                                           \
                "beq.w 5f\n"                                                                             \
                "4:" REPEAT(4, GEMV_K8(paired))                                                          \
                "ldr r7, [sp, #8]\n"                                                                     \
                "cmp r0, r7\n"                                                                           \
                "bne.w 4b\n"                                                                             \
                "5: ldrd r6, r7, [sp, #16]\n"                                                            \
                "mov r1, lr\n"                                                                           \
                "stm r6!, {r2-r5}\n"                                                                     \
                "str r6, [sp, #16]\n"                                                                    \
                "cmp r6, r7\n"                                                                           \
                "blo.w 1b\n"                                                                             \
                "add sp, #24\n"                                                                          \
                "pop {r4-r11, pc}\n");                                                                   \
    }
GEMV_ACCUMULATE_FUNCTION(accumulate_gemv, 0)
GEMV_ACCUMULATE_FUNCTION(accumulate_gemv_paired, 1)

#define GEMV_MAX_BLOCKS 32

/* Computes all output channels of one pixel. With `has_uniform_scale`, all channels use the first channel's
 * multiplier, so only their biases are read from flash. */
ALWAYS_INLINE void compute_gemv(const gemm_params *params, const int8_t *input, int8_t *output, int32_t *packed_input,
                                int paired, int rounding, int has_uniform_scale) {
    int32_t accumulators[2 * GEMV_MAX_BLOCKS];
    const int32_t k = params->k, zero_point = params->epilogue.zero_point,
                  *channel_params = params->epilogue.channel_params;
    const int32_t uniform_params[3] = {0, channel_params[2], rounding == ROUND_ONCE ? 0 : channel_params[4]};
    dsp_gemv_args args = {packed_input, packed_input + k % 32 / 2, packed_input + k / 2, 2 * k, accumulators, NULL};
    NO_UNROLL for (const int8_t *end = input + k; input != end; input += 4, packed_input += 2)
        packed_input[0] = extend_even_bytes(load_s8x4(input)), packed_input[1] = extend_odd_bytes(load_s8x4(input));
    NO_UNROLL for (int32_t first_channel = 0; first_channel < 2 * params->block_count;
                   first_channel += 2 * GEMV_MAX_BLOCKS) {
        args.accumulators_end = accumulators + clamp(2 * params->block_count - first_channel, 0, 2 * GEMV_MAX_BLOCKS);
        CALL_NAKED(paired ? accumulate_gemv_paired : accumulate_gemv, &args, params->weights + first_channel * k);
        NO_UNROLL for (const int32_t *pair = accumulators, *end = args.accumulators_end; pair != end;
                       pair += 2, output += 2, channel_params += 2 * CHANNEL_WORDS(rounding)) {
            int32_t results[2] = {pair[0] + channel_params[0],
                                  (int32_t)((uint32_t)pair[1] + (uint32_t)channel_params[1])};
            if (paired) results[1] = (int32_t)((uint32_t)results[1] - (uint32_t)results[0]) >> 8;
            UNROLL for (int channel = 0; channel < 2; channel++)
                results[channel] =
                    has_uniform_scale
                        ? requantize_accumulator(results[channel], uniform_params, 1, zero_point, rounding)
                        : requantize_accumulator(results[channel], channel_params + channel, 2, zero_point, rounding);
            output[0] = (int8_t)results[0], output[1] = (int8_t)results[1];
        }
    }
}

#define DSP_GEMV_UKERNEL(name, ...)                                                                                 \
    NEVER_INLINE void name(const gemm_params *params, const int8_t *input, int8_t *output, int32_t *packed_input) { \
        compute_gemv(params, input, output, packed_input, __VA_ARGS__);                                             \
        if (params->epilogue.lut) apply_lut(output, output, 2 * params->block_count, params->epilogue.lut);         \
    }

#define ISA_GEMM_APPLIES_LUT
NEVER_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    int32_t *packed_input = (int32_t *)(void *)scratch;
    const int32_t k = params->k;
    const channel_epilogue *epilogue = &params->epilogue;
    dsp_gemm_task task = {.channel_params = epilogue->channel_params,
                          .weights = params->weights,
                          .block_bytes = 2 * k,
                          .packed_input = packed_input,
                          .lut_center = epilogue->lut ? epilogue->lut + 128 : NULL,
                          .packed_input_end = NULL,
                          .output = args->output,
                          .output_stride = args->output_stride,
                          .output_rewind = 0,
                          .channel_params_end =
                              epilogue->channel_params + 2 * CHANNEL_WORDS(epilogue->rounding) * params->block_count,
                          .zero_point = epilogue->zero_point,
                          .skipped_steps = K_LOOP_STEPS - 1 - (k / 2 - 2) % K_LOOP_STEPS};
    const int8_t *input = args->input;
    ptrdiff_t remaining = args->pixel_count, stride = args->input_stride;
    while (remaining >= 4) {
        const ptrdiff_t pixel_count =
            remaining < params->packed_pixel_count ? remaining & -4 : params->packed_pixel_count;
        task.packed_input_end = packed_input + pixel_count * k / 2;
        task.output_rewind = 2 - pixel_count * task.output_stride;
        CALL_NAKED(pack_input_s16, packed_input, input, stride, k, task.packed_input_end);
        CALL_NAKED(params->ukernel, &task);
        remaining -= pixel_count, input += pixel_count * stride, task.output += pixel_count * task.output_stride;
    }
    for (; remaining; remaining--, input += stride, task.output += task.output_stride)
        params->remainder_ukernel(params, input, task.output, packed_input);
}
