/* Plain fp32, fp16 and bf16 arrays, and the ways to round into them. */
#ifndef HALFSTEP_FORMATS_FLOATS_H
#define HALFSTEP_FORMATS_FLOATS_H

#include "formats/formats.h"
#include "lanes/lanes.h"

/* The elements that one vector holds: `count` of them, from index `at`. */
typedef struct span {
    uint64_t at;
    size_t count;
} span;

/* The vector at `at` of a run that ends before `end`. */
KERNEL span span_before(uint64_t at, uint64_t end)
{
    const span s = {at, end - at < LANE_COUNT ? (size_t)(end - at) : LANE_COUNT};
    return s;
}

KERNEL span whole_span(uint64_t at)
{
    const span s = {at, LANE_COUNT};
    return s;
}

KERNEL lanes without_padding(lanes x, span s)
{
    if (s.count >= LANE_COUNT)
        return x;
    return lanes_zero_where(~words_less(words_indices(), words_all((uint32_t)s.count)), x);
}

KERNEL words load_words(const void *array, size_t width, span s)
{
    return words_load((const char *)array + s.at * width, width, s.count);
}

KERNEL void store_words(void *array, size_t width, span s, words x)
{
    words_store((char *)array + s.at * width, x, width, s.count);
}

KERNEL lanes load_floats(const void *array, halfstep_type type, span s)
{
    if (type == HALFSTEP_FP16)
        return lanes_load_f16((const uint16_t *)array + s.at, s.count);
    if (type == HALFSTEP_BF16)
        return lanes_from_bits(words_load_high((const uint16_t *)array + s.at, s.count));
    return lanes_from_bits(load_words(array, 4, s));
}

/* Stores a value that `type` holds, or the high half of one for bf16. fp16 rounds to even. */
KERNEL void store_floats(void *array, halfstep_type type, span s, lanes x)
{
    if (type == HALFSTEP_FP16)
        lanes_store_f16((uint16_t *)array + s.at, x, s.count);
    else if (type == HALFSTEP_BF16)
        words_store_high((uint16_t *)array + s.at, lanes_bits(x), s.count);
    else
        store_words(array, 4, s, lanes_bits(x));
}

/* To nearest even. A NaN must have come from bf16, or its payload could carry into the sign. */
KERNEL lanes round_bf16(lanes x)
{
    const words bits = lanes_bits(x);
    return lanes_from_bits((bits + 0x7FFFU + (bits >> 16 & 1U)) & 0xFFFF0000U);
}

/* Each rounds away from zero with a chance equal to the fraction that is dropped, given uniform
 * noise. The bf16 one leaves the dropping to store_floats. */
KERNEL lanes dither_bf16(lanes x, words dither)
{
    return lanes_from_bits(lanes_bits(x) + (dither >> 16));
}

KERNEL lanes dither_f16(lanes x, words dither)
{
    /* Lifting a subnormal into the lowest normal binade gives it fp16's spacing. */
    const uint32_t smallest_normal = 0x38800000U;
    const words magnitude = lanes_magnitude(x);
    const lanes lift =
        lanes_from_bits(words_less(magnitude, words_all(smallest_normal)) & smallest_normal);
    const words lifted = lanes_bits(lanes_from_bits(magnitude) + lift);
    const lanes rounded = lanes_from_bits((lifted + (dither >> 19)) & ~0x1FFFU) - lift;
    /* A GPU's arithmetic would change a NaN's bits. */
    return lanes_select(lanes_exceed(x, INFINITY_BITS), x,
                        lanes_with_sign_of(lanes_bits(rounded), x));
}

#endif
