/* GEMM for the Cortex-M0, M0+ and M23, which have no multiply-accumulate and only eight usable registers. Two pixels
 * are packed into one word as `first + 65536 * second`, so one multiplication serves both (SIMD within a register).
 * Each 16-bit half holds the sum of two products without overflow. A block is two output channels, and a tile is four
 * pixels.
 *
 * k is the reduction dimension. For each two consecutive indices along k, the packed input has four words: two for
 * pixels 0 and 1, then two for pixels 2 and 3. */
#include "assembly.h"

/* `packed` accumulates the whole words, and `upper` accumulates their upper halves. A negative lower half borrows 1
 * from the upper half. ASRS leaves the lower half's sign bit in the carry flag, so ADCS adds the borrowed 1 back. */
#define ACCUMULATE_PIXEL_PAIR(packed, upper) \
    "ldm r0!, {r6, r7}\n"                    \
    "muls r6, r4\n"                          \
    "muls r7, r5\n"                          \
    "adds r6, r7\n"                          \
    "add " packed ", r6\n"                   \
    "asrs r6, #16\n"                         \
    "adcs " upper ", r6\n"
#define THUMB1_K_STEP(k_index)                         \
    "ldrb r4, [r1, #" STRINGIFY(2 * k_index) "]\n"     \
    "ldrb r5, [r1, #" STRINGIFY(2 * k_index + 2) "]\n" \
    "sxtb r4, r4\n"                                    \
    "sxtb r5, r5\n" ACCUMULATE_PIXEL_PAIR("r8", "r2") ACCUMULATE_PIXEL_PAIR("r9", "r3")
#define UNPACK_ACCUMULATORS(packed, upper, lower) \
    "lsls r6, " upper ", #16\nmov " lower ", " packed "\nsubs " lower ", r6\n"

/* Computes the accumulators of one channel for four pixels. The channel's weights are every second byte of
 * `weights`. */
NAKED_FUNCTION void thumb1_gemm_ukernel(const int32_t *packed_input IN_REGISTER, const int8_t *weights IN_REGISTER,
                                        int32_t *accumulators IN_REGISTER, int32_t k IN_REGISTER) {
    __asm__(".syntax unified\n"
            "mov r12, r8\n"
            "push {r2, r4-r7, lr}\n"
            "mov r4, r9\n"
            "push {r4}\n"
            "lsls r4, r3, #1\n"
            "adds r4, r1\n"
            "mov lr, r4\n"
            "movs r2, #0\n"
            "mov r8, r2\n"
            "mov r9, r2\n"
            /* Each iteration advances by 8 along k. If k is an odd multiple of 4, jump to the middle of the loop. */
            "lsrs r3, #3\n"
            "mov r3, r2\n"
            "bcc 1f\n"
            "subs r1, #8\n"
            "b 2f\n"
            "1:" THUMB1_K_STEP(0) THUMB1_K_STEP(2)
            "2:" THUMB1_K_STEP(4) THUMB1_K_STEP(6)
            "adds r1, #16\n"
            "cmp r1, lr\n"
            "bne 1b\n"
            UNPACK_ACCUMULATORS("r8", "r2", "r0") UNPACK_ACCUMULATORS("r9", "r3", "r1")
            "pop {r4, r5}\n"
            "stm r5!, {r0-r3}\n"
            "mov r8, r12\n"
            "mov r9, r4\n"
            "pop {r4-r7, pc}\n");
}

/* Packs the inputs of two pixels, from index k - 1 down to 0. `packed_input` points to the destination of the last four
 * indices. */
NEVER_INLINE void pack_pixel_pair(int32_t *packed_input, const int8_t *first, const int8_t *second, int32_t k) {
    NO_UNROLL for (int32_t k_index = k; k_index;) {
        UNROLL for (int index = 3; index >= 0; index--) {
            k_index--;
            OPTIMIZATION_BARRIER(k_index);
            packed_input[index / 2 * 4 + index % 2] = first[k_index] + second[k_index] * 65536;
        }
        packed_input -= 8;
    }
}

/* Requantizes and stores one channel of four pixels. `strided_params` points to the channel's bias, multiplier and
 * shifts, which are two words apart because the parameters of two channels are interleaved. */
ALWAYS_INLINE void store_channel(int8_t *output, ptrdiff_t output_stride, const int32_t *accumulators,
                                 const int32_t *strided_params, int32_t zero_point, int rounding) {
    const int32_t channel_params[3] = {strided_params[0], strided_params[2],
                                       rounding == ROUND_ONCE ? 0 : strided_params[4]};
    /* The micro-kernel stores both lower halves, then both upper halves: pixels 0, 2, 1, 3. */
    UNROLL for (int pixel = 0; pixel < 4; pixel++, output += output_stride)
        *output = (int8_t)requantize_accumulator(accumulators[pixel / 2 + pixel % 2 * 2] + channel_params[0],
                                                 channel_params, 1, zero_point, rounding);
}

ALWAYS_INLINE void compute_all_blocks(const gemm_params *params, int8_t *output, ptrdiff_t output_stride,
                                      const int32_t *packed_input, int rounding) {
    const int8_t *weights = params->weights;
    const int32_t *block_params = params->epilogue.channel_params;
    int32_t accumulators[4];
    NO_UNROLL for (int32_t remaining = params->block_count; remaining;
                   remaining--, weights += 2 * params->k, block_params += 2 * CHANNEL_WORDS(rounding)) {
        NO_UNROLL for (int channel = 0; channel < 2; channel++, output++) {
            CALL_NAKED(thumb1_gemm_ukernel, packed_input, weights + channel, accumulators, params->k);
            store_channel(output, output_stride, accumulators, block_params + channel, params->epilogue.zero_point,
                          rounding);
        }
    }
}

NEVER_INLINE void compute_thumb1_tile(const gemm_params *params, const int8_t *input, int8_t *output,
                                      const gemm_args *args, int32_t *packed_input) {
    const int32_t k = params->k;
    pack_pixel_pair(packed_input + 2 * k - 8, input, input + args->input_stride, k);
    pack_pixel_pair(packed_input + 2 * k - 6, input + 2 * args->input_stride, input + 3 * args->input_stride, k);
    if (params->epilogue.rounding == ROUND_ONCE)
        compute_all_blocks(params, output, args->output_stride, packed_input, ROUND_ONCE);
    else
        compute_all_blocks(params, output, args->output_stride, packed_input,
                           HAS_UNRESTRICTED_SCALE ? ROUND_ANY_SCALE : ROUND_TWICE);
}
