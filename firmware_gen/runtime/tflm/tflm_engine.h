/* Implements the engine_* functions with TensorFlow Lite Micro's interpreter. api.h builds the model's public C API on
 * those functions. This implementation needs no heap and no static constructors. */
#include <new>

#include "tensorflow/lite/micro/micro_interpreter.h"

alignas(16) static uint8_t arena[ARENA_BYTES] IN_ARENA_SECTION;
static tflite::MicroInterpreter *interpreter;
/* The indices of the input tensor and of the row that are fed next. */
static size_t next_input = INPUT_COUNT, next_row;

static int engine_begin(void) {
    alignas(Resolver) static uint8_t resolver_storage[sizeof(Resolver)];
    alignas(tflite::MicroInterpreter) static uint8_t interpreter_storage[sizeof(tflite::MicroInterpreter)];
    if (!interpreter) {
        Resolver *resolver = ::new (resolver_storage) Resolver;
        if (!add_operators(*resolver)) return -1;
        auto *new_interpreter = ::new (interpreter_storage)
            tflite::MicroInterpreter(tflite::GetModel(MODEL_DATA), *resolver, arena, sizeof arena);
        if (new_interpreter->AllocateTensors() != kTfLiteOk) return -1;
        interpreter = new_interpreter;
    }
    next_input = next_row = 0;
    return 0;
}

static int8_t *engine_get_input_row(void) {
    if (next_input == INPUT_COUNT) return nullptr;
    return interpreter->input(next_input)->data.int8 + next_row * input_rows[next_input].row_bytes;
}

/* Moves to the next input row, and runs the inference after the last one. Returns 0, or -1 on an error. */
static int engine_advance(void) {
    if (++next_row == input_rows[next_input].rows) next_row = 0, next_input++;
    return next_input < INPUT_COUNT || interpreter->Invoke() == kTfLiteOk ? 0 : -1;
}

const void *API(output)(int index) {
    return interpreter && (size_t)index < interpreter->outputs_size() ? interpreter->output(index)->data.data : nullptr;
}

/* Per-layer callbacks are not supported with this interpreter. */
void API(observe)(API(observer) *) {}

#include "api.h"
