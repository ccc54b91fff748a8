/* GEMM for AVX2. A tile is 4 pixels by one block of nr output channels, where nr is 8 or 16. The input is packed into
 * scratch as int16. The weight layout is [block][k / 2][channel][2], where k is the length of a dot product. */

/* Computes all output channels of `pixel_count` pixels. */
ALWAYS_INLINE void compute_pixel_tile(const gemm_params *params, gemm_args args, int8_t *packed_input, int pixel_count,
                                      int nr) {
    const int vector_count = nr / LANE_COUNT;
    const ptrdiff_t k = params->k, packed_stride = 2 * ((k + 15) & ~15);
    const int32_t *channel_params = params->epilogue.channel_params, zero_point = params->epilogue.zero_point;
    const int8_t *weights = params->weights;
    UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
        NO_UNROLL for (ptrdiff_t index = 0; index < k; index += 16)
            _mm256_storeu_si256((__m256i_u *)(packed_input + pixel * packed_stride + 2 * index),
                                load_s8x16_widened(args.input + pixel * args.input_stride + index));
    }
    NO_UNROLL for (int32_t remaining = params->block_count; remaining;
                   remaining--, channel_params += nr * MAX_CHANNEL_WORDS, args.output += nr) {
        vec_s32 accumulators[4][2];
        UNROLL for (int index = 0; index < pixel_count * vector_count; index++)
            accumulators[index / vector_count][index % vector_count] =
                load_s32(channel_params + index % vector_count * LANE_COUNT);
        NO_UNROLL for (ptrdiff_t index = 0; index < k; index += 2, weights += 2 * nr) {
            UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
                __m256i pair =
                    _mm256_set1_epi32(*(const aliased_int32 *)(packed_input + pixel * packed_stride + 2 * index));
                UNROLL for (int vector = 0; vector < vector_count; vector++)
                    accumulators[pixel][vector] +=
                        (vec_s32)_mm256_madd_epi16(pair, load_s8x16_widened(weights + 16 * vector));
            }
        }
        /* A block's `channel_params` are nr biases, nr multipliers and nr shifts. HAS_UNRESTRICTED_SCALE is 1 if the
         * model has a scale that needs the general form of requantization (ROUND_ANY_SCALE in fixed_point.h). */
        UNROLL for (int vector = 0; vector < vector_count; vector++) {
            const int32_t *vector_params = channel_params + vector * LANE_COUNT;
            const vec_s32 multiplier = load_s32(vector_params + nr), shifts = load_s32(vector_params + 2 * nr);
            UNROLL for (int pixel = 0; pixel < pixel_count; pixel++)
                store_s8(args.output + pixel * args.output_stride + vector * LANE_COUNT,
                         requantize(accumulators[pixel][vector], multiplier, shifts, HAS_UNRESTRICTED_SCALE),
                         zero_point, LANE_COUNT);
        }
    }
}

ALWAYS_INLINE void compute_all_tiles(const gemm_params *params, gemm_args args, int8_t *scratch, int nr) {
    for (; args.pixel_count >= 4;
         args.pixel_count -= 4, args.input += 4 * args.input_stride, args.output += 4 * args.output_stride)
        compute_pixel_tile(params, args, scratch, 4, nr);
    for (; args.pixel_count; args.pixel_count--, args.input += args.input_stride, args.output += args.output_stride)
        compute_pixel_tile(params, args, scratch, 1, nr);
}

NEVER_INLINE void run_gemm(const gemm_params *params, const gemm_args *args, int8_t *scratch) {
    if (params->nr == 16) compute_all_tiles(params, *args, scratch, 16);
    else compute_all_tiles(params, *args, scratch, 8);
}
