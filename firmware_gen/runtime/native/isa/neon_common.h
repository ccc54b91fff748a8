/* The vector type and the requantization primitives that 32-bit and 64-bit NEON share. The including header defines
 * LANE_COUNT. */
#include <arm_neon.h>

#define VECTOR_REGISTER_COUNT (LANE_COUNT / 4)
typedef int32_t vec_s32 __attribute__((vector_size(4 * LANE_COUNT)));

/* Gives intrinsics access to the 128-bit registers of a vector. */
typedef union {
    vec_s32 all;
    int32x4_t registers[VECTOR_REGISTER_COUNT];
} vec_registers;

/* `is_scale_unrestricted` means that the multiplier may be below 2^30. NEON ignores this flag, because VQRDMULH is
 * exact for any multiplier. */
ALWAYS_INLINE vec_s32 doubling_high_mul(vec_s32 x, vec_s32 multiplier, int is_scale_unrestricted) {
    (void)is_scale_unrestricted;
    vec_registers values = {x}, multipliers = {multiplier};
    UNROLL for (int index = 0; index < VECTOR_REGISTER_COUNT; index++)
        values.registers[index] = vqrdmulhq_s32(values.registers[index], multipliers.registers[index]);
    return values.all;
}

/* Divides by a power of two, and rounds ties away from zero. VRSHL rounds ties upward, so 1 is first subtracted from
 * each negative value. */
ALWAYS_INLINE vec_s32 rounding_divide_by_pot(vec_s32 x, vec_s32 shifts) {
    vec_registers values = {x}, amounts = {shifts};
    UNROLL for (int index = 0; index < VECTOR_REGISTER_COUNT; index++) {
        values.registers[index] =
            vrshlq_s32(vsraq_n_s32(values.registers[index], values.registers[index], 31), amounts.registers[index]);
    }
    return values.all;
}

#define ISA_HAS_ROUND_HALF_UP
ALWAYS_INLINE vec_s32 divide_by_pot_round_half_up(vec_s32 x, vec_s32 shifts) {
    vec_registers values = {x}, amounts = {shifts};
    UNROLL for (int index = 0; index < VECTOR_REGISTER_COUNT; index++)
        values.registers[index] = vrshlq_s32(values.registers[index], amounts.registers[index]);
    return values.all;
}
