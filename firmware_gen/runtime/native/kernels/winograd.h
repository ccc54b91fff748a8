/* A 3x3 convolution with stride 1 by Winograd's F(2x2, 3x3) algorithm, in integers, for Arm's DSP extension.
 *
 * A tile is 2x2 output pixels, which depend on 4x4 input pixels. The input transform turns those into 16 terms. Each
 * term is multiplied by a weight that was transformed at compile time, so a tile needs 16 multiplications instead of
 * 36 for each input and output channel. The output transform gives exactly 4 times a direct convolution's accumulators.
 *
 * A call takes four input rows and computes two output rows. If the output height is odd, the last call computes one.
 * A call processes a group of four adjacent tiles at a time. */
#ifndef WINOGRAD_H_
#define WINOGRAD_H_

#include "assembly.h"
#include "simd.h"
#include "window.h"

typedef struct {
    /* The layout is [block of 2 output channels][16 terms][input channel pair][2 output channels][2 input channels].
     * Each four input channels form the pairs (0, 2) and (1, 3). */
    const int16_t *weights;
    channel_epilogue epilogue;
    int32_t channels, input_width, output_width, padding, padding_value;
} winograd_params;

typedef struct {
    /* The number of input channel pairs, rounded up to an even number. */
    int32_t pair_count;
    int32_t output_channels, has_odd_width, rounding;
    /* The number of tile groups that are transformed together, so that they share each block of weights. */
    int32_t group_count;
    /* Whether to copy each block of weights to scratch before use, because it is too large for the flash cache. */
    int32_t copies_weights;
} winograd_config;

#define TERM_COUNT 16
#define GROUP_TILES 4
#define GROUP_INPUT_COLUMNS (2 * GROUP_TILES + 2)

typedef struct {
    /* The address of each input pixel of the current tile group. */
    const int8_t *input_pixels[4][GROUP_INPUT_COLUMNS];
    /* [term][tile][output channel]. These are prefix sums over the terms, because the micro-kernel does not clear its
     * registers between terms. */
    uint32_t accumulators[TERM_COUNT][GROUP_TILES][2];
    /* The transformed input: [group][input channel pair][term][tile]. It is followed by the buffer for copied
     * weights, and by one pixel that is filled with the padding value. */
    int32_t transformed[];
} MAY_ALIAS winograd_scratch;

/* Returns a + b, or a - b if `subtract` is set, for two packed int16 values. */
ALWAYS_INLINE int32_t add_s16x2(int32_t a, int32_t b, int subtract) {
    if (subtract) __asm__("ssub16 %0, %1, %2" : "=r"(a) : "r"(a), "r"(b) : "cc");
    else __asm__("sadd16 %0, %1, %2" : "=r"(a) : "r"(a), "r"(b) : "cc");
    return a;
}

/* Computes four terms for four input channels of each tile, from the sum or the difference of two input rows. */
ALWAYS_INLINE void transform_row_pair(int32_t *transformed, const int8_t *const *first_row,
                                      const int8_t *const *second_row, int32_t channel, int subtract) {
    int32_t column_terms[2][GROUP_INPUT_COLUMNS];
    UNROLL for (int column = 0; column < GROUP_INPUT_COLUMNS; column++) {
        const int32_t a = load_s8x4(first_row[column] + channel), b = load_s8x4(second_row[column] + channel);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            int32_t *const dst = transformed + odd * TERM_COUNT * GROUP_TILES, *const row_terms = column_terms[odd],
                           tile = column / 2;
            row_terms[column] = odd ? add_s16x2(extend_odd_bytes(a), extend_odd_bytes(b), subtract)
                                    : add_s16x2(extend_even_bytes(a), extend_even_bytes(b), subtract);
            if (column < 2) continue;
            /* Tiles overlap by two columns, so this is the third or fourth column of the previous tile. */
            if (column % 2 == 0) {
                dst[tile - 1] = add_s16x2(row_terms[column - 2], row_terms[column], 1);
                dst[GROUP_TILES + tile - 1] = add_s16x2(row_terms[column - 1], row_terms[column], 0);
                dst[2 * GROUP_TILES + tile - 1] = add_s16x2(row_terms[column], row_terms[column - 1], 1);
            } else {
                dst[3 * GROUP_TILES + tile - 1] = add_s16x2(row_terms[column - 2], row_terms[column], 1);
            }
        }
    }
}

NEVER_INLINE void transform_inputs(const winograd_scratch *scratch, int32_t *group, int32_t channels) {
    /* Each entry is {row of terms, minuend input row, subtrahend input row}. */
    static const uint8_t subtracted_rows[3][3] = {{0, 0, 2}, {2, 2, 1}, {3, 1, 3}};
    NO_UNROLL for (int index = 0; index < 3; index++) {
        const uint8_t *rows = subtracted_rows[index];
        int32_t *dst = group + rows[0] * 4 * GROUP_TILES;
        NO_UNROLL for (int32_t channel = 0; channel < channels; channel += 4, dst += 2 * TERM_COUNT * GROUP_TILES)
            transform_row_pair(dst, scratch->input_pixels[rows[1]], scratch->input_pixels[rows[2]], channel, 1);
    }
    int32_t *dst = group + 4 * GROUP_TILES;
    NO_UNROLL for (int32_t channel = 0; channel < channels; channel += 4, dst += 2 * TERM_COUNT * GROUP_TILES)
        transform_row_pair(dst, scratch->input_pixels[1], scratch->input_pixels[2], channel, 0);
}

/* Accumulates two input channels of one term. r0 points to the transformed input and r1 to the weights. The
 * accumulators are r2 to r9. */
#if DUAL_ISSUE
#define WINOGRAD_K_STEP          \
    "ldrd r10, r11, [r1], #8\n"  \
    "ldrd r12, lr, [r0], #256\n" \
    "smlad r2, r12, r10, r2\n"   \
    "smlad r3, r12, r11, r3\n"   \
    "ldr r12, [r0, #-248]\n"     \
    "smlad r4, lr, r10, r4\n"    \
    "smlad r5, lr, r11, r5\n"    \
    "ldr lr, [r0, #-244]\n"      \
    "smlad r6, r12, r10, r6\n"   \
    "smlad r7, r12, r11, r7\n"   \
    "smlad r8, lr, r10, r8\n"    \
    "smlad r9, lr, r11, r9\n"
#else
#define WINOGRAD_K_STEP          \
    "ldrd r10, r11, [r1], #8\n"  \
    "ldrd r12, lr, [r0, #8]\n"   \
    "smlad r6, r12, r10, r6\n"   \
    "smlad r7, r12, r11, r7\n"   \
    "smlad r8, lr, r10, r8\n"    \
    "smlad r9, lr, r11, r9\n"    \
    "ldrd r12, lr, [r0], #256\n" \
    "smlad r2, r12, r10, r2\n"   \
    "smlad r3, r12, r11, r3\n"   \
    "smlad r4, lr, r10, r4\n"    \
    "smlad r5, lr, r11, r5\n"
#endif
STATIC_ASSERT(channel_pair_stride_is_256_bytes, TERM_COUNT * GROUP_TILES * sizeof(int32_t) == 256);

/* Defines a micro-kernel that fills `accumulators` for one block of two output channels. For each term, the loop runs
 * `iterations` times, with WINOGRAD_K_STEP repeated `unrolled_steps` times in its body. The accumulators are then
 * stored, and r0 is moved to the start of the next term, 16 bytes after the start of the current one. The stack holds
 * `accumulators` and `transformed_end`. */
#define WINOGRAD_UKERNEL(name, unrolled_steps, iterations)                                                     \
    NAKED_FUNCTION void name(const int32_t *transformed IN_REGISTER, const int16_t *weights IN_REGISTER,       \
                             uint32_t *accumulators IN_REGISTER, const int32_t *transformed_end IN_REGISTER) { \
        __asm__(".syntax unified\n"                                                                            \
                "push {r2-r11, lr}\n"                                                                          \
                FOR_REGISTERS("r2, r3, r4, r5, r6, r7, r8, r9", "movs \\reg, #0\n")                            \
                ".balign 4\n"                                                                                  \
                "1:" REPEAT(unrolled_steps, WINOGRAD_K_STEP)                                                   \
                "ldrd r10, r11, [sp]\n"                                                                        \
                IF(iterations > 1, "cmp r0, r11\nblo.w 1b\n")                                                  \
                "stm r10!, {r2-r9}\n"                                                                          \
                "str r10, [sp]\n"                                                                              \
                "sub r11, r0, r11\n"                                                                           \
                "sub r0, #" STRINGIFY(256 * unrolled_steps * iterations) "\n"                                  \
                "adds r0, #16\n"                                                                               \
                "cmp r11, #" STRINGIFY(16 * (TERM_COUNT - 1)) "\n"                                             \
                "bne.w 1b\n"                                                                                   \
                "add sp, #8\n"                                                                                 \
                "pop {r4-r11, pc}\n");                                                                         \
    }
typedef void winograd_ukernel(const int32_t *transformed, const int16_t *weights, uint32_t *accumulators,
                              const int32_t *transformed_end);

/* The output transform of one channel of one tile, into results[row][column]. Differences of the prefix sums in
 * `accumulators` recover the individual terms. The arithmetic is unsigned because intermediate values may overflow;
 * only the results fit in int32. */
ALWAYS_INLINE void transform_outputs(int32_t results[2][2], const uint32_t *accumulators, int32_t bias) {
    uint32_t upper[2] = {0, 0}, lower[2] = {0, 0}, previous = 0;
    UNROLL for (int row = 0; row < 4; row++) {
        const uint32_t *terms = accumulators + row * 4 * GROUP_TILES * 2, last = terms[3 * GROUP_TILES * 2];
        const uint32_t row_results[2] = {terms[2 * GROUP_TILES * 2] - previous,
                                         2 * terms[GROUP_TILES * 2] - terms[0] - last};
        UNROLL for (int column = 0; column < 2; column++) {
            if (row < 3) upper[column] += row_results[column];
            if (row > 0) lower[column] += row == 1 ? row_results[column] : 0u - row_results[column];
        }
        previous = last;
        /* Prevents the optimizer from loading all 16 terms first, which spills registers. */
        if (row) __asm__("" : "+r"(accumulators), "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1]));
    }
    UNROLL for (int column = 0; column < 2; column++) {
        results[0][column] = bias + ((int32_t)upper[column] >> 2);
        results[1][column] = bias + ((int32_t)lower[column] >> 2);
    }
}

/* The destination of adjacent tiles. If the call has only one output row, `row_stride` is 0, so both rows of a tile
 * have the same address. The upper row is stored last, and overwrites the unused lower row. */
typedef struct {
    int8_t *output;
    ptrdiff_t row_stride;
    int32_t column_count;
} winograd_output_range;

/* Transforms, requantizes and stores one output channel of a tile group. `strided_params` points to the channel's bias,
 * multiplier and shifts, which are two words apart because the parameters of two channels are interleaved. */
ALWAYS_INLINE void store_tiles(winograd_output_range range, const uint32_t *accumulators, const int32_t *strided_params,
                               int32_t zero_point, winograd_config config) {
    const int32_t channel_params[3] = {strided_params[0], strided_params[2],
                                       config.rounding == ROUND_ONCE ? 0 : strided_params[4]};
    NO_UNROLL for (const int8_t *end = range.output + range.column_count * config.output_channels; range.output < end;
                   range.output += 2 * config.output_channels, accumulators += 2) {
        int32_t results[2][2];
        transform_outputs(results, accumulators, channel_params[0]);
        UNROLL for (int row = 1; row >= 0; row--) {
            int8_t *output = range.output + row * range.row_stride;
            output[0] = (int8_t)requantize_accumulator(results[row][0], channel_params, 1, zero_point, config.rounding);
            if (!config.has_odd_width || range.output + config.output_channels < end)
                output[config.output_channels] =
                    (int8_t)requantize_accumulator(results[row][1], channel_params, 1, zero_point, config.rounding);
        }
    }
}

NEVER_INLINE void resolve_input_pixels(winograd_scratch *scratch, const winograd_params *layer,
                                       const multirow_window_call *call, int32_t first_column,
                                       const int8_t *padding_pixel) {
    const int32_t channels = layer->channels, input_width = layer->input_width;
    NO_UNROLL for (int row = 0; row < 4; row++) {
        const uint32_t width = call->rows[row] == NULL_OFFSET ? 0 : (uint32_t)input_width;
        const int8_t *start = width ? get_operand_pointer(call->rows[row]) : padding_pixel;
        UNROLL for (int32_t column = 0; column < GROUP_INPUT_COLUMNS; column++) {
            const int32_t input_column = first_column + column;
            scratch->input_pixels[row][column] =
                (uint32_t)input_column < width ? start + input_column * channels : padding_pixel;
        }
    }
}

/* Eight words, which the C compiler copies with one LDM and one STM. */
typedef struct {
    int32_t words[8];
} MAY_ALIAS weight_chunk;

NEVER_INLINE void copy_weights(weight_chunk *dst, const weight_chunk *src, int32_t pair_count) {
    NO_UNROLL for (; pair_count; pair_count--, dst += 4, src += 4) {
        UNROLL for (int chunk = 0; chunk < 4; chunk++) dst[chunk] = src[chunk];
    }
}

/* Computes all output channels of the tile groups in `scratch->transformed`, and stores them to `range`. */
ALWAYS_INLINE void compute_tile_groups(winograd_config config, winograd_ukernel *ukernel, const winograd_params *layer,
                                       winograd_scratch *scratch, winograd_output_range range) {
    const int32_t *block_params = layer->epilogue.channel_params, zero_point = layer->epilogue.zero_point;
    const int group_words = config.pair_count * TERM_COUNT * GROUP_TILES;
    int32_t *const weight_buffer = scratch->transformed + config.group_count * group_words;
    NO_UNROLL for (int first_channel = 0; first_channel < config.output_channels;
                   first_channel += 2, block_params += 2 * CHANNEL_WORDS(config.rounding)) {
        const int16_t *weights = layer->weights + first_channel * TERM_COUNT * 2 * config.pair_count;
        const int channels = config.output_channels % 2 && first_channel + 1 == config.output_channels ? 1 : 2;
        if (config.copies_weights) {
            copy_weights((weight_chunk *)weight_buffer, (const weight_chunk *)weights, config.pair_count);
            weights = (const int16_t *)(void *)weight_buffer;
        }
        const int32_t *group = scratch->transformed;
        NO_UNROLL for (int32_t x = 0; x < range.column_count; x += 2 * GROUP_TILES, group += group_words) {
            winograd_output_range group_range = {range.output + x * config.output_channels + first_channel,
                                                 range.row_stride, clamp(range.column_count - x, 0, 2 * GROUP_TILES)};
            CALL_NAKED(ukernel, group, weights, scratch->accumulators[0][0], group + group_words);
            NO_UNROLL for (int channel = 0; channel < channels; channel++, group_range.output++)
                store_tiles(group_range, &scratch->accumulators[0][0][channel], block_params + channel, zero_point,
                            config);
        }
    }
}

ALWAYS_INLINE void run_winograd(winograd_config config, winograd_ukernel *ukernel, const winograd_params *layer,
                                const multirow_window_call *call, winograd_scratch *scratch) {
    const int group_words = config.pair_count * TERM_COUNT * GROUP_TILES,
              max_columns = config.group_count * 2 * GROUP_TILES;
    const int weight_buffer_words = config.copies_weights * config.pair_count * TERM_COUNT * 2;
    int8_t *const padding_pixel =
        (int8_t *)(scratch->transformed + config.group_count * group_words + weight_buffer_words);
    int8_t *const output = get_arena_pointer(call->output);
    const ptrdiff_t row_bytes = layer->output_width * config.output_channels,
                    row_stride = call->output_row_count == 2 ? row_bytes : 0;
    fill_bytes_padded(padding_pixel, layer->padding_value, layer->channels);
    NO_UNROLL for (int32_t first_column = 0; first_column < layer->output_width; first_column += max_columns) {
        const winograd_output_range range = {output + first_column * config.output_channels, row_stride,
                                             clamp(layer->output_width - first_column, 0, max_columns)};
        int32_t *group = scratch->transformed;
        NO_UNROLL for (int32_t x = 0; x < range.column_count; x += 2 * GROUP_TILES, group += group_words) {
            resolve_input_pixels(scratch, layer, call, first_column + x - layer->padding, padding_pixel);
            transform_inputs(scratch, group, layer->channels);
        }
        compute_tile_groups(config, ukernel, layer, scratch, range);
    }
    if (layer->epilogue.lut) apply_lut(output, output, row_bytes + row_stride, layer->epilogue.lut);
}

#define WINOGRAD_KERNEL(name, unrolled_steps, iterations, ...)                                            \
    WINOGRAD_UKERNEL(name##_ukernel, unrolled_steps, iterations)                                          \
    NEVER_INLINE void name(const void *parameters, const void *arguments, int8_t *scratch) {              \
        const winograd_config config = {unrolled_steps * iterations, __VA_ARGS__};                        \
        run_winograd(config, name##_ukernel, parameters, arguments, (winograd_scratch *)(void *)scratch); \
    }

#endif
