/* The entries of a model's layer table, and the encoding of its program. The program is an array of `program_word`
 * integers that lists the kernel calls in execution order. */
#ifndef LAYER_H_
#define LAYER_H_

#include "memory.h"

typedef struct {
    kernel_function *function;
    const void *parameters;
    uint16_t argument_count;
    /* Set if each call depends on the previous one, so that one thread must run them all. */
    uint8_t is_sequential;
    /* The number of bytes that a call writes is `bytes_per_count` times the call's argument at `count_argument_index`,
     * or just `bytes_per_count` if that index is 0. The application's per-call callback (see model_observe) receives
     * this size. */
    uint8_t count_argument_index;
    uint32_t bytes_per_count;
} layer_entry;

/* A call is a layer index followed by that layer's arguments. The first argument is always the offset of the output. */
#define GET_LAYER_INDEX(call) ((call)[0])
#define GET_ARGUMENTS(call) ((call) + 1)
#define GET_OUTPUT_ARGUMENT(call) ((call)[1])

/* The input layer has no kernel. Each of its calls gives the arena offset of one input row. */
#define INPUT_LAYER_INDEX 0
typedef struct {
    program_word output;
} input_call;

/* Checks at compile time that `field` is argument number `index`, which is where the model compiler stores it. */
#define ASSERT_ARGUMENT(call_struct, field, index) \
    STATIC_ASSERT(call_struct##_has_##field, offsetof(call_struct, field) == (index) * sizeof(program_word))

#endif
