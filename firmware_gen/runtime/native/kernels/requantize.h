/* QUANTIZE from int16 to int16 or int8. `call->length` is the number of elements to convert. */
#include "fixed_point.h"
#include "memory.h"

typedef struct {
    packed_multiplier scale;
    int32_t input_zero_point, output_zero_point, is_output_int16;
} requantize_params;

static void run_requantize(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const requantize_params layer = *(const requantize_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const aliased_int16 *input = (const aliased_int16 *)get_operand_pointer(call->input);
    (void)scratch;
    for (program_word index = 0, count = call->length; index < count; index++) {
        int32_t value = requantize_scalar(input[index] - layer.input_zero_point, layer.scale) + layer.output_zero_point;
        if (layer.is_output_int16) ((aliased_int16 *)output)[index] = (int16_t)clamp(value, INT16_MIN, INT16_MAX);
        else output[index] = (int8_t)clamp(value, INT8_MIN, INT8_MAX);
    }
}
