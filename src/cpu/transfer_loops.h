/* Moving state and plain arrays to and from fp32, outside a step. */
#ifndef HALFSTEP_CPU_TRANSFER_LOOPS_H
#define HALFSTEP_CPU_TRANSFER_LOOPS_H

#include "cpu/target.h"
#include "formats/moments.h"
#include "formats/noise.h"
#include "formats/weights.h"

static void read_part(const planned_tensor *t, halfstep_part part, float *values)
{
    for (uint64_t at = 0; at < t->size; at += LANE_COUNT) {
        const span s = span_before(at, t->size);
        const lanes x = part == HALFSTEP_WEIGHT
                            ? load_weight(t->weight, t->master, t->kind.weights, s)
                            : load_moment(t->moments[part], t->moment_scales[part], t->kind.moments,
                                          (int)part, s);
        store_floats(values, HALFSTEP_FP32, s, x);
    }
}

KERNEL lanes storable_in_int8(const float *values, int index, span s)
{
    const lanes x = load_floats(values, HALFSTEP_FP32, s);
    return flush_moment(HALFSTEP_MOMENTS_FP32, index,
                        lanes_saturate(x, moment_limit(HALFSTEP_MOMENTS_INT8)));
}

static void write_int8_block(const planned_tensor *t, int index, const float *values,
                             uint64_t begin, uint64_t end)
{
    words largest = words_all(0);
    for (uint64_t at = begin; at < end; at += LANE_COUNT)
        largest = words_max(largest,
                            lanes_magnitude(storable_in_int8(values, index, span_before(at, end))));
    const uint32_t top = int8_top(index, words_largest(largest));
    t->moment_scales[index][begin / HALFSTEP_INT8_BLOCK] = float_from_bits(top);
    for (uint64_t at = begin; at < end; at += LANE_COUNT) {
        const span s = span_before(at, end);
        store_words(
            t->moments[index], 1, s,
            encode_int8(index, storable_in_int8(values, index, s), top, words_all(NO_NOISE)));
    }
}

static void write_part(const planned_tensor *t, halfstep_part part, const float *values)
{
    const variant v = t->kind;
    if (part != HALFSTEP_WEIGHT && v.moments == HALFSTEP_MOMENTS_INT8) {
        for (uint64_t at = 0; at < t->size; at += HALFSTEP_INT8_BLOCK) {
            const uint64_t full = at + HALFSTEP_INT8_BLOCK;
            write_int8_block(t, (int)part, values, at, full < t->size ? full : t->size);
        }
        return;
    }
    for (uint64_t at = 0; at < t->size; at += LANE_COUNT) {
        const span s = span_before(at, t->size);
        const lanes x = load_floats(values, HALFSTEP_FP32, s);
        if (part == HALFSTEP_WEIGHT)
            store_weight(t->weight, t->master, v.weights, s,
                         lanes_saturate(x, type_limit(weight_type_of(v.weights))),
                         words_all(NO_NOISE));
        else
            store_moment(t->moments[part], v.moments, s, lanes_saturate(x, moment_limit(v.moments)),
                         words_all(NO_NOISE));
    }
}

KERNEL void cast_vector(void *to, halfstep_type to_type, const void *from, halfstep_type from_type,
                        span s)
{
    lanes x = load_floats(from, from_type, s);
    if (to_type == HALFSTEP_BF16) {
        const lanes quiet_nan = lanes_from_bits(lanes_bits(x) | 0x00400000U);
        x = lanes_select(lanes_exceed(x, INFINITY_BITS), quiet_nan, round_bf16(x));
    }
    store_floats(to, to_type, s, x);
}

static void cast_array(void *to, halfstep_type to_type, const void *from, halfstep_type from_type,
                       uint64_t size)
{
    uint64_t at = 0;
    for (; size - at >= LANE_COUNT; at += LANE_COUNT)
        cast_vector(to, to_type, from, from_type, whole_span(at));
    if (at < size)
        cast_vector(to, to_type, from, from_type, span_before(at, size));
}

#endif
