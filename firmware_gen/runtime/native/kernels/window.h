/* The geometry of a sliding window along one row, for convolutions and pooling. The model compiler resolves the
 * vertical geometry, and gives each kernel call the offsets of that call's input rows. A tap is one (y, x) position of
 * the window. */
#ifndef WINDOW_H_
#define WINDOW_H_

#include "memory.h"

typedef struct {
    /* `height` and `width` are the kernel size. `stride` and `dilation` are horizontal, and `padding` is the number
     * of padded columns on the left. */
    int32_t height, width, stride, dilation, padding;
    int32_t input_width, output_width, channels;
    /* The half-open range of output columns whose windows include no horizontal padding. */
    int32_t interior_start, interior_end;
    int32_t padding_value;
} window_params;

/* The arguments of a call that computes one output row. `rows` has one input row offset for each kernel row,
 * or NULL_OFFSET for a row in the padding. A program_word is an unsigned integer in the generated table of calls. */
typedef struct {
    program_word output, rows[];
} window_call;

/* The arguments of a call that computes several consecutive output rows. Each operator defines the order of `rows`. */
typedef struct {
    program_word output, output_row_count, rows[];
} multirow_window_call;

ALWAYS_INLINE const int8_t *get_input_row(program_word offset) {
    return offset == NULL_OFFSET ? NULL : get_operand_pointer(offset);
}

/* Returns the input pixel that output column `x` reads at `kernel_x`. Returns `padding_row` instead if that
 * pixel is in the padding. */
ALWAYS_INLINE const int8_t *get_tap_pointer(const window_params *window, const int8_t *row, int32_t x, int32_t kernel_x,
                                            const int8_t *padding_row) {
    int32_t column = x * window->stride + kernel_x * window->dilation - window->padding;
    return !row || (uint32_t)column >= (uint32_t)window->input_width ? padding_row : row + column * window->channels;
}

#endif
