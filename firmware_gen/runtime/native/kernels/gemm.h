/* The int8 GEMM of every convolution and fully connected layer: [pixels, k] inputs times packed [k, channels] weights,
 * requantized to int8. A micro-kernel computes a tile of mr pixels by nr output channels. A block is nr consecutive
 * output channels.
 *
 * The instruction set's header (ISA_GEMM) defines run_gemm(params, args, scratch), which always writes all nr channels
 * of a block. The instruction set's GemmConfig in compiler/isa.py tells the model compiler how to pack the weights. */
#ifndef GEMM_H_
#define GEMM_H_

#include "simd.h"

typedef struct gemm_params {
    const int8_t *weights;
    channel_epilogue epilogue;
    /* `k` is the reduction dimension, padded with zero weights to the instruction set's k_alignment. */
    int32_t k, block_count, nr;
    /* The capacity, in pixels, of the packed-input buffer at the start of scratch. */
    int32_t packed_pixel_count;
    /* The micro-kernel that is specialized for this layer, or NULL if the instruction set has only a generic one. */
    void (*ukernel)(const void *task);
    /* The single-pixel micro-kernel for the pixels after the last full tile, or NULL if run_gemm computes those
     * pixels itself. */
    void (*remainder_ukernel)(const struct gemm_params *params, const int8_t *input, int8_t *output,
                              int32_t *packed_input);
} gemm_params;

typedef struct {
    const int8_t *input;
    int8_t *output;
    ptrdiff_t input_stride, output_stride, pixel_count;
} gemm_args;

/* The argument of the Helium and NEON micro-kernels. */
typedef struct {
    const gemm_params *params;
    const gemm_args *args;
} gemm_task;

#include ISA_GEMM

#endif
