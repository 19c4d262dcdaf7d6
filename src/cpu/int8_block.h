/* Stores one block of an int8 moment, whose scale depends on all of its values. */
#ifndef HALFSTEP_CPU_INT8_BLOCK_H
#define HALFSTEP_CPU_INT8_BLOCK_H

#include "cpu/views.h"

/* For a block or a tail, whose padding is zero. */
static void store_int8_values(const planned_tensor *t, int index, const lanes *values,
                              ramp dither_ramp, uint64_t begin, uint64_t end)
{
    words largest = words_all(0);
    for (size_t i = 0; begin + i * LANE_COUNT < end; i++)
        largest = words_max(largest, lanes_magnitude(values[i]));
    for (uint64_t at = begin; at < end; at += LANE_COUNT)
        store_int8(t, span_before(at, end), index, *values++, words_largest(largest),
                   ramp_at(dither_ramp, at));
}

/* The same bits for a whole block, four vectors at a time. One lane of `largest` holds the largest
 * magnitude among `values`. */
KERNEL void store_int8_block(uint8_t *codes, float *scale, int index, const lanes *values,
                             words largest, ramp dither_ramp)
{
    const uint32_t top = int8_top(index, words_largest(largest));
    *scale = float_from_bits(top);
    words dither = ramp_at(dither_ramp, 0);
    FOR_EACH_VECTOR (quad, BLOCK_VECTORS / 4) {
        words levels[4], signs[4];
        FOR_EACH_VECTOR (i, 4) {
            levels[i] = int8_level(index, values[4 * quad + i], top, dither);
            signs[i] = lanes_bits(values[4 * quad + i]);
            dither += LANE_COUNT * dither_ramp.slope;
        }
        /* Packing saturates at the last level, and keeps a float's sign. */
        words bytes = vectors_pack(levels, index == 0);
        if (index == 0)
            bytes |= vectors_pack(signs, true) & 0x80808080U;
        vector_store_packed(codes + quad * sizeof bytes, bytes);
    }
}

#endif
