/* GEMM for Helium. A block is nr = 4 output channels, and a tile is one block of mr = 2 pixels. Loads and
 * multiplications alternate, so that the core overlaps them. Weights are [block][k / 16][4 channels][16], where k is
 * the reduction dimension. */

ALWAYS_INLINE void accumulate_k16(int32_t accumulators[2][4], const int8_t *first_pixel, const int8_t *second_pixel,
                                  const int8_t *weights, int pixel_count) {
    const int8x16_t x[2] = {vldrbq_s8(first_pixel), vldrbq_s8(second_pixel)};
    UNROLL for (int channel = 0; channel < 4; channel++) {
        const int8x16_t weight_vector = vldrbq_s8(weights + 16 * channel);
        UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
            accumulators[pixel][channel] = vmladavaq_s8(accumulators[pixel][channel], x[pixel], weight_vector);
#ifndef __clang__
            /* Prevents GCC from loading all weights first, which spills them to the stack. */
            __asm__ volatile("" : "+Te"(accumulators[pixel][channel]));
#endif
        }
    }
}

/* `unrolled_k` is k if the reduction is fully unrolled, or 0 to use a loop. */
ALWAYS_INLINE void compute_tile(int8_t *output, const int8_t *input, const gemm_args *args, const int8_t *weights,
                                const int32_t *channel_params, int32_t k, int32_t zero_point, int pixel_count,
                                int unrolled_k, int rounding) {
    int32_t accumulators[2][4] = {{0}};
    const int8_t *second_pixel = pixel_count == 2 ? input + args->input_stride : input;
    if (unrolled_k) {
        if (unrolled_k > 16) VOLATILE_OPTIMIZATION_BARRIER(weights);
        UNROLL for (int k_index = 0; k_index < unrolled_k; k_index += 16)
            accumulate_k16(accumulators, input + k_index, second_pixel + k_index, weights + 4 * k_index, pixel_count);
    } else {
        NO_UNROLL for (const int8_t *end = input + k; input != end; input += 16, second_pixel += 16, weights += 64)
            accumulate_k16(accumulators, input, second_pixel, weights, pixel_count);
    }
    vec_s32 x[2];
    UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
        x[pixel] =
            (vec_s32){accumulators[pixel][0], accumulators[pixel][1], accumulators[pixel][2], accumulators[pixel][3]} +
            load_s32(channel_params);
        x[pixel] = requantize_with_mode(x[pixel], channel_params, LANE_COUNT, rounding);
    }
    if (pixel_count == 2) {
        const int16x8_t bytes = narrow_interleaved(x[0], x[1], zero_point);
        vstrbq_s32(output, vreinterpretq_s32_s16(bytes));
        vstrbq_s32(output + args->output_stride, vreinterpretq_s32_s16(vrev32q_s16(bytes)));
    } else {
        store_s8(output, x[0], zero_point, LANE_COUNT);
    }
}

ALWAYS_INLINE void compute_all_blocks(const gemm_task *task, int unrolled_k, int rounding) {
    const gemm_params *params = task->params;
    const gemm_args args = *task->args;
    const int8_t *weights = params->weights;
    const int32_t *channel_params = params->epilogue.channel_params, k = params->k,
                  zero_point = params->epilogue.zero_point;
    const int block_words = 4 * CHANNEL_WORDS(rounding);
    NO_UNROLL for (int32_t block = 0; block < params->block_count;
                   block++, channel_params += block_words, weights += 4 * k) {
        int32_t cached_params[4 * MAX_CHANNEL_WORDS];
        const int8_t *input = args.input;
        int8_t *output = args.output + 4 * block;
        UNROLL for (int index = 0; index < block_words; index += 4)
            store_s32(cached_params + index, load_s32(channel_params + index));
        NO_UNROLL for (ptrdiff_t remaining = args.pixel_count / 2; remaining;
                       remaining--, input += 2 * args.input_stride, output += 2 * args.output_stride)
            compute_tile(output, input, &args, weights, cached_params, k, zero_point, 2, unrolled_k, rounding);
        if (args.pixel_count % 2)
            compute_tile(output, input, &args, weights, cached_params, k, zero_point, 1, unrolled_k, rounding);
    }
}

#define HELIUM_GEMM_UKERNEL(name, unrolled_k, rounding) \
    NEVER_INLINE void name(const void *task) { compute_all_blocks(task, unrolled_k, rounding); }

ALWAYS_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    const gemm_task task = {params, args};
    (void)scratch;
    params->ukernel(&task);
}
