/* GEMM in scalar C99. It computes mr = 1 pixel by nr = 2 output channels (a block) at a time. Weights are
 * [block][k][2 channels], where k is the length of a dot product. On Thumb-1 cores such as the Cortex-M0+,
 * thumb1_gemm.h can compute four pixels at a time. */
#ifdef THUMB_1
#include "thumb1_gemm.h"
#endif

/* Not inlined, so that its loop can use all registers. */
NEVER_INLINE void accumulate_channel_pair(int32_t *accumulators, const int8_t *input, const int8_t *weights,
                                          int32_t k) {
    int32_t first = accumulators[0], second = accumulators[1];
    NO_UNROLL for (const int8_t *end = input + k; input != end; input += 4, weights += 8) {
        UNROLL for (int index = 0; index < 4; index++) {
            first += input[index] * weights[2 * index];
            second += input[index] * weights[2 * index + 1];
#ifdef THUMB_1
            /* Prevents the optimizer from loading all 4 inputs and 8 weights first, which spills registers. */
            __asm__ volatile("" : "+r"(first), "+r"(second) : : "memory");
#endif
        }
    }
    accumulators[0] = first, accumulators[1] = second;
}

NEVER_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    const int32_t rounding = params->epilogue.rounding, zero_point = params->epilogue.zero_point, k = params->k;
    ptrdiff_t pixel = 0;
    (void)scratch;
#ifdef THUMB_1
    for (; params->packed_pixel_count && pixel + 4 <= args->pixel_count; pixel += 4)
        compute_thumb1_tile(params, args->input + pixel * args->input_stride,
                            args->output + pixel * args->output_stride, args, (int32_t *)(void *)scratch);
#endif
    for (; pixel < args->pixel_count; pixel++) {
        const int8_t *weights = params->weights, *input = args->input + pixel * args->input_stride;
        const int32_t *channel_params = params->epilogue.channel_params;
        int8_t *output = args->output + pixel * args->output_stride;
        for (int32_t remaining = params->block_count; remaining;
             remaining--, weights += 2 * k, channel_params += 2 * CHANNEL_WORDS(rounding)) {
            int32_t accumulators[2] = {channel_params[0], channel_params[1]};
            accumulate_channel_pair(accumulators, input, weights, k);
            UNROLL for (int channel = 0; channel < 2; channel++)
                *output++ = (int8_t)requantize_accumulator(accumulators[channel], channel_params + channel, 2,
                                                           zero_point, rounding);
        }
    }
}
