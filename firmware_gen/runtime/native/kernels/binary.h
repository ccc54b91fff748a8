/* Elementwise binary operators with broadcasting: ADD, SUB, MUL, SQUARED_DIFFERENCE, MAXIMUM and MINIMUM. */
#ifndef BINARY_H_
#define BINARY_H_

#include "simd.h"

/* A position is one pixel or token with all its channels. The strides are in bytes, between consecutive positions. An
 * operand that is broadcast over the positions has stride 0. */
typedef struct {
    program_word output, a, b, position_count, a_stride, b_stride;
} binary_call;

/* BINARY_ADD implements ADD and SUB with TFLite's three requantizations. BINARY_AFFINE instead computes
 * (a * a.factor + b * b.factor + affine_offset) >> affine_shift, and is used where that formula is exact. */
enum binary_kind { BINARY_AFFINE, BINARY_ADD, BINARY_SQUARED_DIFFERENCE, BINARY_MUL, BINARY_MAXIMUM, BINARY_MINIMUM };

/* One operand's conversion to the common scale: requantize((x - zero_point) * factor) * sign. A sign of -1 turns the
 * addition into a subtraction. BINARY_AFFINE uses only `factor`, as the operand's coefficient. */
typedef struct {
    int32_t zero_point, factor, sign;
    packed_multiplier scale;
} operand_params;

typedef struct {
    operand_params a, b;
    packed_multiplier scale;
    const int8_t *lut;
    int32_t channels, zero_point, affine_offset;
} binary_params;

typedef struct {
    enum binary_kind kind;
    /* `mul_rounding` is the ROUND_* mode (see fixed_point.h) with which BINARY_MUL requantizes. */
    int32_t affine_shift, mul_rounding;
    /* Set if b has only one value per position. That value is broadcast over the channels. */
    int32_t b_is_scalar;
} binary_config;

ALWAYS_INLINE vec_s32 convert_to_common_scale(vec_s32 x, operand_params operand) {
    return requantize_per_tensor(x * operand.factor, operand.scale, 1) * operand.sign;
}

/* Computes min(count, LANE_COUNT) outputs. If `b_scalar` is not NULL, its value is broadcast in place of `b_input`. */
ALWAYS_INLINE void compute_binary_vector(const binary_params *layer, int8_t *output, const int8_t *a_input,
                                         const int8_t *b_input, const int8_t *b_scalar, ptrdiff_t count,
                                         binary_config config) {
    const enum binary_kind kind = config.kind;
    const int is_centered = kind == BINARY_ADD || kind == BINARY_SQUARED_DIFFERENCE || kind == BINARY_MUL;
    vec_s32 a = is_centered ? load_s8_centered(a_input, layer->a.zero_point) : load_s8(a_input), b, result;
    if (b_scalar) b = broadcast_s32((int16_t)(*b_scalar - (is_centered ? layer->b.zero_point : 0)));
    else b = is_centered ? load_s8_centered(b_input, layer->b.zero_point) : load_s8(b_input);
    switch (kind) {
    case BINARY_AFFINE: /* The model compiler has checked this against BINARY_ADD on all input pairs. */
        store_s8_shifted(output, a * layer->a.factor + (b * layer->b.factor + layer->affine_offset),
                         config.affine_shift, count);
        return;
    case BINARY_MUL:
        store_s8_requantized(output, a * b, layer->scale, config.mul_rounding, layer->zero_point, count);
        return;
    case BINARY_MAXIMUM: result = max_s32(a, b); break;
    case BINARY_MINIMUM: result = a + b - max_s32(a, b); break;
    default:
        result = convert_to_common_scale(a, layer->a) + convert_to_common_scale(b, layer->b);
        result = requantize_per_tensor(kind == BINARY_ADD ? result : result * result, layer->scale, 1);
    }
    store_s8(output, result, layer->zero_point, count);
}

/* Computes `count` contiguous outputs. */
ALWAYS_INLINE void compute_binary_segment(const binary_params *layer, int8_t *output, const int8_t *a, const int8_t *b,
                                          ptrdiff_t count, binary_config config) {
    const int b_is_scalar = config.b_is_scalar;
    const int8_t first_b = *b, *b_scalar = b_is_scalar ? &first_b : NULL;
    /* With few lanes, loop overhead is a large part of these operators' time, so each iteration does two vectors. */
    if (LANE_COUNT <= 4 && (config.kind == BINARY_AFFINE || config.kind == BINARY_MUL)) {
        NO_UNROLL for (int8_t *end = output + (count & -(2 * LANE_COUNT)); output != end;) {
            /* Prevents the optimizer from replacing the three pointers by a shared index, which costs additions. */
            OPTIMIZATION_BARRIER(output);
            OPTIMIZATION_BARRIER(a);
            OPTIMIZATION_BARRIER(b);
            UNROLL for (int vector = 0; vector < 2;
                        vector++, output += LANE_COUNT, a += LANE_COUNT, b += b_is_scalar ? 0 : LANE_COUNT)
                compute_binary_vector(layer, output, a, b, b_scalar, LANE_COUNT, config);
        }
        count &= 2 * LANE_COUNT - 1;
    }
    NO_UNROLL for (int8_t *end = output + (count & -LANE_COUNT); output != end;
                   output += LANE_COUNT, a += LANE_COUNT, b += b_is_scalar ? 0 : LANE_COUNT)
        compute_binary_vector(layer, output, a, b, b_scalar, LANE_COUNT, config);
    if (count &= LANE_COUNT - 1) compute_binary_vector(layer, output, a, b, b_scalar, count, config);
}

ALWAYS_INLINE void run_binary(const void *parameters, const void *arguments, binary_config config) {
    const binary_call *call = arguments;
    /* A local copy cannot alias the output, so its fields stay in registers. */
    const binary_params layer = *(const binary_params *)parameters;
    int8_t *output = get_arena_pointer(call->output);
    const int8_t *a = get_operand_pointer(call->a), *b = get_operand_pointer(call->b);
    const ptrdiff_t total_bytes = (ptrdiff_t)call->position_count * layer.channels, a_stride = call->a_stride,
                    b_stride = call->b_stride;
    const ptrdiff_t segment_bytes =
        a_stride == layer.channels && b_stride == a_stride && !config.b_is_scalar ? total_bytes : layer.channels;
    NO_UNROLL for (ptrdiff_t offset = 0; offset != total_bytes; offset += segment_bytes, a += a_stride, b += b_stride)
        compute_binary_segment(&layer, output + offset, a, b, segment_bytes, config);
    if (layer.lut) apply_lut(output, output, total_bytes, layer.lut);
}

#define BINARY_KERNEL(name, ...)                                                             \
    NEVER_INLINE void name(const void *parameters, const void *arguments, int8_t *scratch) { \
        const binary_config config = {__VA_ARGS__};                                          \
        (void)scratch;                                                                       \
        run_binary(parameters, arguments, config);                                           \
    }

#endif
