/* GEMM for 32-bit NEON. A tile is mr = 4 pixels by nr = 8 output channels, and a block is those nr channels. Weights
 * are [block][k / 2][channel][2]. Pairs of int8 products are summed in int16. If the model has a weight of -128
 * (HAS_FULL_RANGE_WEIGHTS), that sum could overflow, so each product is added to the int32 accumulator separately. */
#define GEMM_MR 4
#define GEMM_K_STEP 4

/* Accumulates four values of k for four channels. `x` holds two pairs of inputs, and repeats each pair once per
 * channel. The first pair is multiplied by `first_weights`, and the second pair by `second_weights`. */
ALWAYS_INLINE int32x4_t accumulate_k4(int32x4_t accumulators, int16x4x2_t x, int8x8_t first_weights,
                                      int8x8_t second_weights) {
    const int8x8_t first_pair = vreinterpret_s8_s16(x.val[0]), second_pair = vreinterpret_s8_s16(x.val[1]);
    if (HAS_FULL_RANGE_WEIGHTS)
        return vpadalq_s16(vpadalq_s16(accumulators, vmull_s8(first_pair, first_weights)),
                           vmull_s8(second_pair, second_weights));
    return vpadalq_s16(accumulators, vmlal_s8(vmull_s8(first_pair, first_weights), second_pair, second_weights));
}

/* `k_unroll` must divide `k`. */
ALWAYS_INLINE void compute_tile(const int8_t *weights, const int32_t *channel_params, int32_t k, int32_t zero_point,
                                gemm_args args, int pixel_count, int k_unroll) {
    const int8_t *input[GEMM_MR], *end = weights + k * LANE_COUNT;
    int32x4_t low[GEMM_MR], high[GEMM_MR];
    UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
        low[pixel] = vld1q_s32(channel_params), high[pixel] = vld1q_s32(channel_params + 4);
        input[pixel] = args.input + pixel * args.input_stride;
    }
    NO_UNROLL do {
        UNROLL for (int k_index = 0; k_index < k_unroll; k_index += GEMM_K_STEP, weights += GEMM_K_STEP * LANE_COUNT) {
            const int8x16_t first_weights = vld1q_s8(weights), second_weights = vld1q_s8(weights + 16);
            UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
                const int16x4x2_t x = vld2_dup_s16((const int16_t *)(const void *)input[pixel]);
                input[pixel] += GEMM_K_STEP;
                OPTIMIZATION_BARRIER(input[pixel]);
                low[pixel] = accumulate_k4(low[pixel], x, vget_low_s8(first_weights), vget_low_s8(second_weights));
                high[pixel] = accumulate_k4(high[pixel], x, vget_high_s8(first_weights), vget_high_s8(second_weights));
            }
            /* Prevents the optimizer from starting the next step's loads early, which spills registers. */
            UNROLL for (int pixel = 0; pixel < pixel_count; pixel++)
                __asm__ volatile("" : "+w"(low[pixel]), "+w"(high[pixel]) : : "memory");
        }
    } while (weights != end);
    /* Prevents the optimizer from keeping the multipliers and shifts in registers that the loop needs. */
    OPTIMIZATION_BARRIER(channel_params);
    const vec_s32 multiplier = load_s32(channel_params + LANE_COUNT),
                  shifts = load_s32(channel_params + 2 * LANE_COUNT);
    UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
        const vec_s32 x = requantize((vec_registers){.registers = {low[pixel], high[pixel]}}.all, multiplier, shifts,
                                     HAS_UNRESTRICTED_SCALE);
        store_s8(args.output + pixel * args.output_stride, x, zero_point, LANE_COUNT);
    }
}

ALWAYS_INLINE void compute_all_blocks(const gemm_params *params, const gemm_args *full_args, int k_unroll) {
    const int32_t k = params->k, zero_point = params->epilogue.zero_point, block_count = params->block_count;
    NO_UNROLL for (int32_t block = 0; block < block_count; block++) {
        const int8_t *weights = params->weights + block * LANE_COUNT * k;
        const int32_t *channel_params = params->epilogue.channel_params + block * LANE_COUNT * MAX_CHANNEL_WORDS;
        gemm_args args = *full_args;
        args.output += block * LANE_COUNT;
        NO_UNROLL for (; args.pixel_count >= GEMM_MR; args.pixel_count -= GEMM_MR) {
            compute_tile(weights, channel_params, k, zero_point, args, GEMM_MR, k_unroll);
            args.input += GEMM_MR * args.input_stride, args.output += GEMM_MR * args.output_stride;
        }
        NO_UNROLL for (; args.pixel_count;
                       args.pixel_count--, args.input += args.input_stride, args.output += args.output_stride)
            compute_tile(weights, channel_params, k, zero_point, args, 1, GEMM_K_STEP);
    }
}

NEVER_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    (void)scratch;
    if (params->k % 16 == 0) compute_all_blocks(params, args, 16);
    else if (params->k % 8 == 0) compute_all_blocks(params, args, 8);
    else compute_all_blocks(params, args, GEMM_K_STEP);
}
