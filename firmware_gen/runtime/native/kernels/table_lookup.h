/* Evaluates any unary function of an 8-bit input through a 256-entry lookup table. One call processes `call->length`
 * elements. */
#include "simd.h"

typedef struct {
    const void *entries;
    int32_t entry_bytes;
} table_lookup_params;

static void run_table_lookup(const void *parameters, const void *arguments, int8_t *scratch) {
    const tile_call *call = arguments;
    const table_lookup_params *layer = parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *input = get_operand_pointer(call->input);
    (void)scratch;
    if (layer->entry_bytes == 1) apply_lut(output, input, call->length, layer->entries);
    else if (layer->entry_bytes == 2)
        for (program_word index = 0; index < call->length; index++)
            ((aliased_int16 *)output)[index] = ((const int16_t *)layer->entries)[input[index] + 128];
    else
        for (program_word index = 0; index < call->length; index++)
            ((aliased_int32 *)output)[index] = ((const int32_t *)layer->entries)[input[index] + 128];
}
