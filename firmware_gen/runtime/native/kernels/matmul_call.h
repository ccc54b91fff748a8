/* The arguments that all BATCH_MATMUL kernels take. One call multiplies `row_count` rows of the left-hand matrix by
 * the whole right-hand matrix. `output`, `lhs` and `rhs` are memory offsets (see memory.h). */
#ifndef MATMUL_CALL_H_
#define MATMUL_CALL_H_

#include "memory.h"

typedef struct {
    program_word output, lhs, rhs, row_count;
} matmul_call;

#endif
