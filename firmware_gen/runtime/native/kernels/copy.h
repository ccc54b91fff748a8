/* A two-level strided copy. Every transpose, slice, pad and concatenation is lowered to calls of this kernel. A segment
 * is a range of bytes that is contiguous in both the input and the output. */
#include "memory.h"

/* The arguments of one call. The outer loop runs `repeat_count` times, and the inner loop copies `segment_count`
 * segments. `output` and `input` are buffer offsets, and all strides are in bytes. A program_word is an unsigned
 * integer in the generated table of kernel calls. */
typedef struct {
    program_word output, input, segment_count, segment_bytes, output_stride, input_stride, repeat_count,
        output_repeat_stride, input_repeat_stride;
} copy_call;

/* The fast path for segments of one byte. The barriers prevent the optimizer from rewriting the pointer increments. */
ALWAYS_INLINE void copy_strided_bytes(int8_t *output, ptrdiff_t output_stride, const int8_t *input,
                                      ptrdiff_t input_stride, ptrdiff_t count) {
    NO_UNROLL for (; count >= 8; count -= 8) {
        UNROLL for (int segment = 0; segment < 8; segment++, output += output_stride, input += input_stride) {
            *output = *input;
            OPTIMIZATION_BARRIER(output);
            OPTIMIZATION_BARRIER(input);
        }
    }
    NO_UNROLL for (; count; count--, output += output_stride, input += input_stride) {
        *output = *input;
        OPTIMIZATION_BARRIER(input);
    }
}

static void run_copy(const void *parameters, const void *arguments, int8_t *scratch) {
    const copy_call *call = arguments;
    const ptrdiff_t segment_count = call->segment_count, segment_bytes = call->segment_bytes,
                    output_stride = call->output_stride, input_stride = call->input_stride;
    (void)parameters, (void)scratch;
    NO_UNROLL for (ptrdiff_t repeat = 0; repeat < (ptrdiff_t)call->repeat_count; repeat++) {
        int8_t *output = get_arena_pointer(call->output) + repeat * (ptrdiff_t)call->output_repeat_stride;
        const int8_t *input = get_operand_pointer(call->input) + repeat * (ptrdiff_t)call->input_repeat_stride;
        if (segment_bytes == 1) copy_strided_bytes(output, output_stride, input, input_stride, segment_count);
        else
            for (ptrdiff_t segment = 0; segment < segment_count; segment++)
                copy_bytes_xor(output + segment * output_stride, input + segment * input_stride, segment_bytes, 0);
    }
}
