/* A bounds-checked version of run_call, which executes one kernel call. It is for single-threaded tests under
 * AddressSanitizer. The sanitizer treats the arena as one object, so it cannot detect an overrun from one tensor into
 * the next. Here a call may read only its operands and its scratch buffer, plus OVERREAD_BYTES after each. It may write
 * only its output and its scratch buffer. */
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Disables the default run_call of engine.h. */
#define HAS_RUN_CALL
static void run_call(const program_word *call, const layer_entry *layer) {
    static int8_t arena_snapshot[ARENA_BYTES];
    /* `call` is a layer index and then the arguments. `sizes` is the scratch size and then each operand's size. */
    const uint32_t *sizes = operand_sizes + (call - program), scratch_bytes = sizes[0];
    memcpy(arena_snapshot, get_arena_pointer(0), ARENA_BYTES);

    ASAN_POISON_MEMORY_REGION(get_arena_pointer(0), ARENA_BYTES);
    ASAN_UNPOISON_MEMORY_REGION(get_arena_pointer(0), scratch_bytes + OVERREAD_BYTES);
    for (int index = 0; index < layer->argument_count; index++)
        if (GET_ARGUMENTS(sizes)[index])
            ASAN_UNPOISON_MEMORY_REGION(get_arena_pointer(GET_ARGUMENTS(call)[index]),
                                        GET_ARGUMENTS(sizes)[index] + OVERREAD_BYTES);
    layer->function(layer->parameters, GET_ARGUMENTS(call), get_arena_pointer(0));
    ASAN_UNPOISON_MEMORY_REGION(get_arena_pointer(0), ARENA_BYTES);

    /* Poisoning does not distinguish writes from reads, so stray writes are detected by comparison with the
     * snapshot. */
    memcpy(arena_snapshot, get_arena_pointer(0), scratch_bytes);
    memcpy(arena_snapshot + GET_OUTPUT_ARGUMENT(call), get_arena_pointer(GET_OUTPUT_ARGUMENT(call)),
           GET_OUTPUT_ARGUMENT(sizes));
    if (memcmp(arena_snapshot, get_arena_pointer(0), ARENA_BYTES)) {
        fprintf(stderr, "Layer %d wrote outside its output and its scratch.\n", (int)GET_LAYER_INDEX(call));
        abort();
    }
}
