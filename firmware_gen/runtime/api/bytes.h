/* Compiler attributes, and memcpy and memset replacements that need no C library. */
#ifndef BYTES_H
#define BYTES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define ALWAYS_INLINE static inline __attribute__((always_inline, unused))
#define NEVER_INLINE static __attribute__((noinline, unused))
#define MAY_ALIAS __attribute__((may_alias))
#define ALIGNED __attribute__((aligned(16)))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_FULLY _Pragma("GCC unroll 128")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")
/* Makes the optimizer treat `value` as unknown, to prevent transformations that would spill registers. */
#define OPTIMIZATION_BARRIER(value) __asm__("" : "+r"(value))
/* Like OPTIMIZATION_BARRIER, but also prevents hoisting expressions that depend on `value` out of a loop. */
#define VOLATILE_OPTIMIZATION_BARRIER(value) __asm__ volatile("" : "+r"(value))
#else
#define ALWAYS_INLINE static inline
#define NEVER_INLINE static inline
#define MAY_ALIAS
#define ALIGNED
#define UNROLL
#define UNROLL_FULLY
#define UNROLL_BY_4
#define NO_UNROLL
#define OPTIMIZATION_BARRIER(value) (void)0
#define VOLATILE_OPTIMIZATION_BARRIER(value) (void)0
#endif

/* C99 has no _Static_assert. An array of negative size stops the build, with `name` in the message. */
#define STATIC_ASSERT(name, condition) typedef char static_assert_##name[(condition) ? 1 : -1]

/* Teensy's linker script places const data in RAM, unless the data is in the .progmem section. */
#if defined(__IMXRT1062__) && defined(ARDUINO)
#define IN_FLASH ALIGNED __attribute__((section(".progmem")))
#else
#define IN_FLASH ALIGNED
#endif

/* copy_unit is the widest type that the core can load and store at an unaligned address. */
#if defined(__GNUC__) && (defined(__ARM_NEON) || defined(__ARM_FEATURE_MVE) || defined(__SSE2__))
typedef uint8_t copy_unit __attribute__((vector_size(16), aligned(1), may_alias));
#define COPY_UNIT_IS_VECTOR
#define BROADCAST_BYTE(byte) ((copy_unit){0} + (uint8_t)(byte))
#elif defined(__GNUC__) && defined(__ARM_FEATURE_UNALIGNED)
typedef uint32_t copy_unit __attribute__((aligned(1), may_alias));
#define BROADCAST_BYTE(byte) (0x01010101u * (uint8_t)(byte))
#else
typedef uint8_t copy_unit;
#define BROADCAST_BYTE(byte) ((uint8_t)(byte))
#endif
#define COPY_UNIT_BYTES ((int)sizeof(copy_unit))

/* Copies exactly `count` bytes, each XORed with `xor_mask`. A mask of 0 gives a plain copy. */
ALWAYS_INLINE void copy_bytes_xor(int8_t *target, const int8_t *source, ptrdiff_t count, uint8_t xor_mask) {
    enum { UNROLLED_BYTES = 4 * COPY_UNIT_BYTES };
    NO_UNROLL for (; count >= UNROLLED_BYTES;
                   count -= UNROLLED_BYTES, target += UNROLLED_BYTES, source += UNROLLED_BYTES) {
        UNROLL for (int offset = 0; offset < UNROLLED_BYTES; offset += COPY_UNIT_BYTES)
            *(copy_unit *)(target + offset) = *(const copy_unit *)(source + offset) ^ BROADCAST_BYTE(xor_mask);
    }
    NO_UNROLL for (; count >= COPY_UNIT_BYTES;
                   count -= COPY_UNIT_BYTES, target += COPY_UNIT_BYTES, source += COPY_UNIT_BYTES)
        *(copy_unit *)target = *(const copy_unit *)source ^ BROADCAST_BYTE(xor_mask);
    NO_UNROLL for (; count > 0; count--) {
        OPTIMIZATION_BARRIER(source);
        *target++ = (int8_t)(*source++ ^ xor_mask);
    }
}

/* The next two functions round `count` up to a multiple of COPY_UNIT_BYTES, so their buffers must be padded. */
ALWAYS_INLINE void copy_bytes_padded(int8_t *target, const int8_t *source, ptrdiff_t count) {
    ptrdiff_t offset = 0;
    NO_UNROLL do *(copy_unit *)(target + offset) = *(const copy_unit *)(source + offset);
    while ((offset += COPY_UNIT_BYTES) < count);
}

ALWAYS_INLINE void fill_bytes_padded(int8_t *target, int32_t byte, ptrdiff_t count) {
    ptrdiff_t offset = 0;
    NO_UNROLL do *(copy_unit *)(target + offset) = BROADCAST_BYTE(byte);
    while ((offset += COPY_UNIT_BYTES) < count);
}

#endif
