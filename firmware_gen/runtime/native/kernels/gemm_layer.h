/* The GEMM wrapper that pointwise and im2col convolutions share. It unpacks int4 weights, handles output channel counts
 * that are not a multiple of nr, and applies the activation's lookup table. run_gemm computes whole blocks, and a block
 * is nr consecutive output channels. */
#ifndef GEMM_LAYER_H_
#define GEMM_LAYER_H_

#include "gemm.h"

typedef struct {
    gemm_params gemm;
    int32_t output_channels;
    /* The number of blocks whose int4 weights are unpacked at a time, and the offset of the unpacked weights in
     * scratch. The count is 0 for int8 weights. */
    int32_t unpacked_block_count, unpacked_weights_offset;
    /* If run_gemm would write past a pixel's last channel, it writes `padded_pixel_count` pixels at a time to scratch
     * at `padded_output_offset`. Those pixels are then copied to the output without their padding channels.
     * `padded_pixel_count` is 0 if run_gemm writes directly to the output. */
    int32_t padded_pixel_count, padded_output_offset;
} gemm_layer_params;

/* Each source word holds eight weights, biased by 8: the first four in the low nibbles, the others in the high nibbles.
 * Adding 0x78 and flipping the top bit subtracts 8 from each byte without a borrow between bytes. */
NEVER_INLINE void unpack_int4_weights(aliased_int32 *dst, const aliased_int32 *src, int32_t count) {
    for (int32_t index = 0; index < count / 8; index++) {
        uint32_t nibbles = (uint32_t)src[index];
        dst[2 * index] = (int32_t)(((nibbles & 0x0f0f0f0fu) + 0x78787878u) ^ 0x80808080u);
        dst[2 * index + 1] = (int32_t)(((nibbles >> 4 & 0x0f0f0f0fu) + 0x78787878u) ^ 0x80808080u);
    }
}

NEVER_INLINE void run_gemm_int4(const gemm_layer_params *layer, const gemm_args *full_args, int8_t *scratch) {
    gemm_params chunk_params = layer->gemm;
    gemm_args args = *full_args;
    const int8_t *int4_weights = chunk_params.weights;
    chunk_params.weights = scratch + layer->unpacked_weights_offset;
    for (int32_t remaining = chunk_params.block_count; remaining; remaining -= chunk_params.block_count) {
        chunk_params.block_count = remaining < layer->unpacked_block_count ? remaining : layer->unpacked_block_count;
        int32_t channels = chunk_params.block_count * chunk_params.nr, weight_count = channels * chunk_params.k;
        unpack_int4_weights((aliased_int32 *)(scratch + layer->unpacked_weights_offset),
                            (const aliased_int32 *)int4_weights, weight_count);
        run_gemm(&chunk_params, &args, scratch);
        int4_weights += weight_count / 2;
        chunk_params.epilogue.channel_params += channels * CHANNEL_WORDS(chunk_params.epilogue.rounding);
        args.output += channels;
    }
}

ALWAYS_INLINE void dispatch_gemm(const gemm_layer_params *layer, const gemm_args *args, int8_t *scratch) {
    if (HAS_INT4_WEIGHTS && layer->unpacked_block_count) run_gemm_int4(layer, args, scratch);
    else run_gemm(&layer->gemm, args, scratch);
}

NEVER_INLINE void run_gemm_padded(const gemm_layer_params *layer, const gemm_args *full_args, int8_t *scratch) {
    gemm_args args = {full_args->input, scratch + layer->padded_output_offset, full_args->input_stride,
                      layer->gemm.block_count * layer->gemm.nr, 0};
    const ptrdiff_t output_channels = layer->output_channels;
    int8_t *output = full_args->output;
    for (ptrdiff_t remaining = full_args->pixel_count; remaining;
         remaining -= args.pixel_count, args.input += args.pixel_count * args.input_stride) {
        args.pixel_count = remaining < layer->padded_pixel_count ? remaining : layer->padded_pixel_count;
        dispatch_gemm(layer, &args, scratch);
        for (ptrdiff_t pixel = 0; pixel < args.pixel_count; pixel++, output += output_channels)
            copy_bytes_xor(output, args.output + pixel * args.output_stride, output_channels, 0);
    }
}

static void run_gemm_layer(const gemm_layer_params *layer, int8_t *output, const int8_t *input, ptrdiff_t input_stride,
                           ptrdiff_t pixel_count, int8_t *scratch) {
    gemm_args args = {input, output, input_stride, layer->output_channels, pixel_count};
    if (layer->padded_pixel_count) run_gemm_padded(layer, &args, scratch);
    else dispatch_gemm(layer, &args, scratch);
#ifndef ISA_GEMM_APPLIES_LUT
    if (layer->gemm.epilogue.lut)
        apply_lut(output, output, pixel_count * layer->output_channels, layer->gemm.epilogue.lut);
#endif
}

#endif
