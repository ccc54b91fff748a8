/* GEMM for AVX-VNNI and AVX-512 VNNI, in blocks of nr = LANE_COUNT output channels. Weights are
 * [block][k / 4][channel][4]. VPDPBUSD needs one unsigned operand, so 128 is added to each input. To compensate, the
 * model compiler has subtracted 128 times the sum of each channel's weights from that channel's bias. */
typedef int32_t unaligned_s8x4 __attribute__((aligned(1), may_alias));

#if LANE_COUNT == 16
#define MAX_TILE_BLOCKS 4
#define ACCUMULATE_DOT4(accumulators, inputs, weights) \
    _mm512_dpbusd_epi32((__m512i)(accumulators), (__m512i)(inputs), (__m512i)(weights))
#elif defined(__AVXVNNI__)
#define MAX_TILE_BLOCKS 2
#define ACCUMULATE_DOT4(accumulators, inputs, weights) \
    _mm256_dpbusd_avx_epi32((__m256i)(accumulators), (__m256i)(inputs), (__m256i)(weights))
#else
#error "This model was generated for a processor with AVX-VNNI."
#endif
/* The maximum number of pixels in a tile. A tile is the part of the output that one call of compute_tile computes.
 * Hiding VPDPBUSD's latency takes eight independent accumulators. Each pixel of each block has one accumulator, so a
 * tile with a single block needs eight pixels. */
#define MAX_MR 8

/* Computes `block_count` blocks of output channels for each of `pixel_count` pixels. `args.output` points to the first
 * channel of `first_block`.
 * The layer's last block may be partial. */
ALWAYS_INLINE void compute_tile(const gemm_params *params, gemm_args args, ptrdiff_t first_block, int block_count,
                                int pixel_count) {
    const ptrdiff_t k = params->k;
    const int8_t *weights = params->weights + first_block * LANE_COUNT * k;
    /* Each block has MAX_CHANNEL_WORDS (3) vectors of int32 parameters: biases, multipliers and shifts. */
    const int32_t *channel_params = params->epilogue.channel_params + first_block * LANE_COUNT * MAX_CHANNEL_WORDS;
    vec_s32 accumulators[MAX_TILE_BLOCKS][MAX_MR];
    UNROLL for (int index = 0; index < block_count * pixel_count; index++)
        accumulators[index / pixel_count][index % pixel_count] =
            load_s32(channel_params + index / pixel_count * LANE_COUNT * MAX_CHANNEL_WORDS);
    ptrdiff_t k_index = 0;
    NO_UNROLL do {
        UNROLL for (int pixel = 0; pixel < pixel_count; pixel++) {
            const vec_s32 inputs =
                broadcast_s32(*(const unaligned_s8x4 *)(args.input + pixel * args.input_stride + k_index)) ^
                (int32_t)0x80808080u;
            UNROLL for (int block = 0; block < block_count; block++) {
                const vec_s32 weight_vector =
                    load_s32((const int32_t *)(const void *)(weights + (block * k + k_index) * LANE_COUNT));
                accumulators[block][pixel] =
                    (vec_s32)ACCUMULATE_DOT4(accumulators[block][pixel], inputs, weight_vector);
            }
        }
    } while ((k_index += 4) != k);
    UNROLL for (int block = 0; block < block_count; block++, channel_params += LANE_COUNT * MAX_CHANNEL_WORDS) {
        const vec_s32 multiplier = load_s32(channel_params + LANE_COUNT),
                      shifts = load_s32(channel_params + 2 * LANE_COUNT);
        const ptrdiff_t count =
            block < block_count - 1 ? LANE_COUNT : args.output_stride - (first_block + block) * LANE_COUNT;
        UNROLL for (int pixel = 0; pixel < pixel_count; pixel++)
            store_s8(args.output + pixel * args.output_stride + block * LANE_COUNT,
                     requantize(accumulators[block][pixel], multiplier, shifts, HAS_UNRESTRICTED_SCALE),
                     params->epilogue.zero_point, count);
    }
}

ALWAYS_INLINE void compute_blocks(const gemm_params *params, gemm_args args, ptrdiff_t first_block, int block_count) {
    const int pixel_count = block_count == 1 ? MAX_MR : MAX_MR / 2;
    args.output += first_block * LANE_COUNT;
    NO_UNROLL for (; args.pixel_count >= pixel_count; args.pixel_count -= pixel_count,
                   args.input += pixel_count * args.input_stride, args.output += pixel_count * args.output_stride)
        compute_tile(params, args, first_block, block_count, pixel_count);
    NO_UNROLL for (; args.pixel_count;
                   args.pixel_count--, args.input += args.input_stride, args.output += args.output_stride)
        compute_tile(params, args, first_block, block_count, 1);
}

NEVER_INLINE void run_gemm(const gemm_params *stored_params, const gemm_args *args, int8_t *scratch) {
    /* A local copy cannot alias the output, so its fields stay in registers. */
    const gemm_params params = *stored_params;
    ptrdiff_t first_block = 0;
    (void)scratch;
    NO_UNROLL for (; first_block + MAX_TILE_BLOCKS <= params.block_count; first_block += MAX_TILE_BLOCKS)
        compute_blocks(&params, *args, first_block, MAX_TILE_BLOCKS);
    if (MAX_TILE_BLOCKS > 2 && first_block + 2 <= params.block_count)
        compute_blocks(&params, *args, first_block, 2), first_block += 2;
    if (first_block < params.block_count) compute_blocks(&params, *args, first_block, 1);
}
