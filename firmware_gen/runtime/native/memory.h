/* The arena and the addressing of operands. The arena is the one buffer that holds all activations. Its first bytes are
 * the scratch buffer, which is temporary memory for a single kernel call.
 *
 * An operand offset below ARENA_BYTES refers to the arena. Any other offset refers to the `constants` array. */
#ifndef MEMORY_H_
#define MEMORY_H_

#include "bytes.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This model's weights and kernels need a little-endian target."
#endif

typedef int16_t aliased_int16 MAY_ALIAS;
typedef int32_t aliased_int32 MAY_ALIAS;

/* The offset of an absent operand, such as an input row that lies in the padding. */
#define NULL_OFFSET ((program_word)-1)

/* The signature of every kernel. `parameters` is the layer's constant struct. `arguments` holds the offsets and
 * counts of one call. The program is a generated integer array that encodes all kernel calls, and `program_word` is its
 * element type. Each argument is one `program_word`. */
typedef void kernel_function(const void *parameters, const void *arguments, int8_t *scratch);

/* The arguments of a kernel that maps one input tile to one output tile. A tile is a contiguous part of a tensor.
 * Each kernel documents whether `length` counts elements or positions. A position is one pixel or token with all its
 * channels. */
typedef struct {
    program_word output, input, length;
} tile_call;

/* SIMD kernels may read, but never write, up to one vector past an operand. ARENA_BYTES includes padding for that. */
#if defined(EXTERNAL_ARENA_SYMBOL)
extern int32_t EXTERNAL_ARENA_SYMBOL[];
#define arena EXTERNAL_ARENA_SYMBOL
#elif defined(ARENA_SECTION)
static int32_t arena[ARENA_BYTES / 4] ALIGNED __attribute__((section(ARENA_SECTION)));
#else
static int32_t arena[ARENA_BYTES / 4] ALIGNED;
#endif

ALWAYS_INLINE int8_t *get_arena_pointer(program_word offset) { return (int8_t *)arena + offset; }

ALWAYS_INLINE const int8_t *get_operand_pointer(program_word offset) {
#ifdef HAS_CONSTANTS
    if (offset >= ARENA_BYTES) return (const int8_t *)constants + (offset - ARENA_BYTES);
#endif
    return get_arena_pointer(offset);
}

#endif
