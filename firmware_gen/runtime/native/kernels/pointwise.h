/* A 1x1 convolution or a fully connected layer. The GEMM reads the input directly, without im2col.
 * `tile_call.length` is the number of pixels to compute. */
#include "gemm_layer.h"

typedef struct {
    gemm_layer_params gemm_layer;
    int32_t input_stride;
} pointwise_params;

static void run_pointwise(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const pointwise_params *layer = parameters;
    run_gemm_layer(&layer->gemm_layer, get_arena_pointer(call->output), get_operand_pointer(call->input),
                   layer->input_stride, call->length, scratch);
}
