/* Moving state to and from fp32, outside a step. */
#ifndef HALFSTEP_CPU_TRANSFER_LOOPS_H
#define HALFSTEP_CPU_TRANSFER_LOOPS_H

#include "cpu/int8_block.h"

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

static void write_int8_block(const planned_tensor *t, int index, const float *values,
                             uint64_t begin, uint64_t end)
{
    const ramp to_nearest = {0, NO_NOISE};
    lanes storable[BLOCK_VECTORS];
    for (uint64_t at = begin; at < end; at += LANE_COUNT) {
        const lanes x = load_floats(values, HALFSTEP_FP32, span_before(at, end));
        storable[(at - begin) / LANE_COUNT] =
            lanes_saturate(x, moment_limit(HALFSTEP_MOMENTS_INT8));
    }
    store_int8_values(t, index, storable, to_nearest, begin, end);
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

#endif
