/* The inference engine's main loop. The generated `program` is a sequence of kernel calls. Each call is stored as a
 * layer index followed by the call's arguments. The input layer has one call for each input row, and execution suspends
 * at that call until the application has supplied the row. API(name) adds the model's prefix to a public symbol. */
#include "layer.h"

#define PROGRAM_END (program + sizeof program / sizeof *program)

static const program_word *next_call = PROGRAM_END;
static API(observer) *observer;

/* Calls `observer`, the application's profiling callback, with the layer index of `call`, the address of its output and
 * the output's size in bytes. */
NEVER_INLINE void report_completed_call(const program_word *call) {
    const layer_entry *layer = &layers[GET_LAYER_INDEX(call)];
    observer((int)GET_LAYER_INDEX(call), get_arena_pointer(GET_OUTPUT_ARGUMENT(call)),
             layer->bytes_per_count *
                 (layer->count_argument_index ? GET_ARGUMENTS(call)[layer->count_argument_index] : 1u));
}

#if THREAD_COUNT > 1
#include "threads.h"
#else
/* For tests, checked_calls.h defines HAS_RUN_CALL and a bounds-checked run_call. */
#ifndef HAS_RUN_CALL
ALWAYS_INLINE void run_call(const program_word *call, const layer_entry *layer) {
    layer->function(layer->parameters, GET_ARGUMENTS(call), get_arena_pointer(0));
}
#endif

/* Runs calls until the next call of the input layer, or the end of the program. Returns 0. */
static int run_until_input(void) {
    const program_word *call = next_call;
    for (; call != PROGRAM_END && GET_LAYER_INDEX(call) != INPUT_LAYER_INDEX;
         call += 1 + layers[GET_LAYER_INDEX(call)].argument_count) {
        run_call(call, &layers[GET_LAYER_INDEX(call)]);
        if (observer) report_completed_call(call);
    }
    next_call = call;
    return 0;
}
#endif

static int engine_begin(void) {
    next_call = program;
    return run_until_input();
}

static int8_t *engine_get_input_row(void) {
    return next_call == PROGRAM_END ? NULL : get_arena_pointer(GET_OUTPUT_ARGUMENT(next_call));
}

static int engine_advance(void) {
    if (observer) report_completed_call(next_call);
    next_call += 1 + sizeof(input_call) / sizeof(program_word);
    return run_until_input();
}

/* Returns the address of the output tensor `index`, or NULL if `index` is out of range. */
const void *API(output)(int index) {
    return (size_t)index < sizeof output_offsets / sizeof *output_offsets ? get_operand_pointer(output_offsets[index])
                                                                          : NULL;
}

void API(observe)(API(observer) *callback) { observer = callback; }

#include "api.h"
