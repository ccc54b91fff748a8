/* Register-tiled depthwise convolution, specialized for each layer shape. Every input offset is then a constant, and
 * taps (filter positions) in the padding need no run-time test.
 *
 * A tile is a few adjacent output pixels of one group of TILE_CHANNEL_COUNT channels. Its accumulators stay in
 * registers, so each weight and input is loaded once for the tile. The instruction set's header (ISA_DEPTHWISE)
 * defines these names:
 *   TILE_CHANNEL_COUNT      the number of channels in a group.
 *   compute_depthwise_tile  computes one tile.
 *   TILE_APPLIES_LUT        1 if compute_depthwise_tile also applies the activation's lookup table, `lut`.
 *   count_group_words       returns the size of one group in `packed_groups`, in int32 words. */
#ifndef DEPTHWISE_TILED_H_
#define DEPTHWISE_TILED_H_

#include "simd.h"
#include "window.h"

#define MAX_KERNEL_SIZE 9

typedef struct {
    /* For each group of TILE_CHANNEL_COUNT channels: their biases and requantization parameters, then their weights. */
    const int32_t *packed_groups;
    const int8_t *lut;
    int32_t zero_point, padding_value;
} depthwise_tiled_params;

typedef struct {
    /* The kernel size, the horizontal geometry and the channel count. See window_params in window.h. */
    int32_t height, width, stride, dilation, padding, input_width, output_width, channels;
    /* `pixel_count` is the width of a full tile. The tiles from output column `interior_start` to `interior_end` are
     * full and read no horizontal padding. */
    int32_t pixel_count, interior_start, interior_end;
    /* `rounding` is a requantization mode (ROUND_* in fixed_point.h). `fits_int16` is set if every requantized value
     * fits in int16 before saturation. */
    int32_t rounding, has_lut, fits_int16;
} depthwise_config;

/* `column` is the input column of the tile's first tap. */
typedef struct {
    int32_t column, pixel_count;
} depthwise_tile;

/* Returns whether any pixel of `tile` reads the input column tile.column + offset. */
ALWAYS_INLINE int is_column_used(depthwise_config config, depthwise_tile tile, int offset) {
    int is_used = 0;
    UNROLL for (int kernel_x = 0; kernel_x < config.width; kernel_x++) {
        const int distance = offset - kernel_x * config.dilation;
        is_used |= distance >= 0 && distance % config.stride == 0 && distance / config.stride < tile.pixel_count;
    }
    return is_used;
}

ALWAYS_INLINE int is_padding(depthwise_config config, int column) { return column < 0 || column >= config.input_width; }

#include ISA_DEPTHWISE

/* Computes the output columns [first, end). Interior tiles differ only in their offset, so one loop serves them all. */
ALWAYS_INLINE void compute_depthwise_tiles(depthwise_config config, const depthwise_tiled_params *layer,
                                           const int8_t *const *rows, int8_t *output, int first, int end) {
    const depthwise_tile tile = {first * config.stride - config.padding, clamp(end - first, 0, config.pixel_count)};
    const int32_t *group_params = layer->packed_groups;
    const depthwise_tiled_params local_layer = *layer;
    if (first >= end) return;
    NO_UNROLL for (int32_t channel = 0; channel < config.channels;
                   channel += TILE_CHANNEL_COUNT, group_params += count_group_words(config)) {
        const int32_t *active_params = group_params;
#ifdef MAX_CACHED_GROUP_WORDS
        /* A local copy cannot alias the output, so it stays in registers for the whole row. */
        int32_t cached_params[MAX_CACHED_GROUP_WORDS];
        if (count_group_words(config) <= MAX_CACHED_GROUP_WORDS)
            active_params = __builtin_memcpy(cached_params, group_params,
                                             sizeof *cached_params * (size_t)count_group_words(config));
#endif
        ptrdiff_t output_offset = 0;
        NO_UNROLL do {
            compute_depthwise_tile(
                config, tile, &local_layer, active_params, rows, channel + output_offset * config.stride,
                output + first * config.channels + channel + output_offset, config.channels - channel);
        } while ((output_offset += tile.pixel_count * config.channels) != (end - first) * config.channels);
    }
}

ALWAYS_INLINE void compute_border_tiles(depthwise_config config, const depthwise_tiled_params *layer,
                                        const int8_t *const *rows, int8_t *output, int first, int end) {
    UNROLL for (; first < end; first += config.pixel_count)
        compute_depthwise_tiles(config, layer, rows, output, first, clamp(end, first, first + config.pixel_count));
}

/* Fills `rows` with a pointer for each kernel row. A row in the padding points to `scratch`, which this function fills
 * with `padding_value`. The model compiler rounds the size of `scratch` up to a multiple of 16 bytes. */
NEVER_INLINE void resolve_input_rows(const int8_t **rows, const window_call *call, int32_t height, int8_t *scratch,
                                     int32_t padding_value, ptrdiff_t row_bytes) {
    NO_UNROLL for (int32_t kernel_y = 0; kernel_y < height; kernel_y++)
        rows[kernel_y] = call->rows[kernel_y] == NULL_OFFSET ? scratch : get_operand_pointer(call->rows[kernel_y]);
    if (call->rows[0] != NULL_OFFSET && call->rows[height - 1] != NULL_OFFSET) return;
    NO_UNROLL for (ptrdiff_t offset = 0; offset < row_bytes; offset += 16) {
        UNROLL for (int unit_offset = 0; unit_offset < 16; unit_offset += COPY_UNIT_BYTES)
            *(copy_unit *)(scratch + offset + unit_offset) = BROADCAST_BYTE(padding_value);
    }
}

#define DEPTHWISE_TILED_KERNEL(name, ...)                                                                 \
    NEVER_INLINE void name(const void *parameters, const void *arguments, int8_t *scratch) {              \
        const depthwise_config config = {__VA_ARGS__};                                                    \
        const depthwise_tiled_params *layer = parameters;                                                 \
        const window_call *call = arguments;                                                              \
        const int8_t *rows[MAX_KERNEL_SIZE];                                                              \
        int8_t *output = get_arena_pointer(call->output);                                                 \
        resolve_input_rows(rows, call, config.height, scratch, layer->padding_value,                      \
                           config.input_width * config.channels);                                         \
        compute_border_tiles(config, layer, rows, output, 0, config.interior_start);                      \
        compute_depthwise_tiles(config, layer, rows, output, config.interior_start, config.interior_end); \
        compute_border_tiles(config, layer, rows, output, config.interior_end, config.output_width);      \
        if (config.has_lut && !TILE_APPLIES_LUT)                                                          \
            apply_lut(output, output, config.output_width * config.channels, layer->lut);                 \
    }

#endif
