/* Converts a plain array from one type to another. */
#ifndef HALFSTEP_CPU_CAST_LOOP_H
#define HALFSTEP_CPU_CAST_LOOP_H

#include "formats/floats.h"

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
