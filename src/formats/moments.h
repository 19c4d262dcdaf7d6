/* Moments in fp32, bf16 or int8. Moment 0 is signed; the others are never negative.
 *
 * int8 keeps a float at the top of each block's magnitudes, and for each element its distance below
 * that in eighths of a binade, measured on the floats' bits. That is a logarithmic code with no
 * logarithm, root or division, and its scale can neither flush nor overflow. A first moment has a
 * sign and 127 levels, and is zero below them. A second moment has 256 levels and stops at the
 * lowest, since too large a denominator is safe and a zero one is not. Both span a factor of about
 * 2^16 in the gradient. */
#ifndef HALFSTEP_FORMATS_MOMENTS_H
#define HALFSTEP_FORMATS_MOMENTS_H

#include "formats/floats.h"

#define INT8_LEVEL_SHIFT 20

/* Subnormals are slow and hardware flushing differs between targets, so tiny moments become zero
 * by comparison. First moments go early enough that their products stay normal too. */
KERNEL uint32_t smallest_moment(int index)
{
    return index == 0 ? (127U - 100U) << 23 : 1U << 23;
}

KERNEL words moment_magnitude(int index, lanes x)
{
    return index == 0 ? lanes_magnitude(x) : lanes_bits(x);
}

/* int8 needs no flushing, since none of its levels is tiny. */
KERNEL lanes flush_moment(halfstep_moments format, int index, lanes x)
{
    const uint32_t smallest = format == HALFSTEP_MOMENTS_INT8 ? 0 : smallest_moment(index);
    return lanes_from_bits(
        words_where_above(moment_magnitude(index, x), smallest - 1, lanes_bits(x)));
}

KERNEL uint32_t int8_last_level(int index)
{
    return index == 0 ? INT8_MAX : UINT8_MAX;
}

KERNEL uint32_t int8_lowest_top(int index)
{
    return smallest_moment(index) + (int8_last_level(index) << INT8_LEVEL_SHIFT);
}

/* A block's scale, from its largest magnitude; 0 makes the whole block zero. Rounding up keeps
 * every level within one binade, where a float's bits are linear in its value, so that dithering
 * them has no bias. */
KERNEL uint32_t int8_top(int index, uint32_t largest)
{
    const uint32_t fraction = (1U << INT8_LEVEL_SHIFT) - 1;
    const uint32_t top = (largest + fraction) & ~fraction, lowest = int8_lowest_top(index);
    if (largest < smallest_moment(index))
        return 0;
    return top < lowest ? lowest : top;
}

/* The level before it is held to the last one. */
KERNEL words int8_level(int index, lanes x, uint32_t top, words dither)
{
    const words distance = top - moment_magnitude(index, x) + (dither >> (32 - INT8_LEVEL_SHIFT));
    return distance >> INT8_LEVEL_SHIFT;
}

KERNEL words encode_int8(int index, lanes x, uint32_t top, words dither)
{
    const words level =
        words_min(int8_level(index, x, top, dither), words_all(int8_last_level(index)));
    return index == 0 ? level | (lanes_bits(x) & SIGN_BIT) >> 24 : level;
}

KERNEL lanes decode_int8(int index, const uint8_t *codes, size_t count, uint32_t top)
{
    if (index != 0) {
        const words below = words_load(codes, 1, count) << INT8_LEVEL_SHIFT;
        return lanes_from_bits(words_max(top - below, words_all(0)));
    }
    /* The complement counts up from the last level, so one test finds the zeros, and one addition
     * gives the others both magnitude and sign. */
    const uint32_t field = SIGN_BIT | int8_last_level(0) << INT8_LEVEL_SHIFT;
    const words code = words_load_signed(codes, 1, count) << INT8_LEVEL_SHIFT;
    const words above = ~code & (top < int8_lowest_top(0) ? 0 : field);
    return lanes_where_nonzero(lanes_from_bits(above), lanes_from_bits(above + (top - field)));
}

KERNEL lanes load_int8_moment(const void *codes, const float *scales, int index, span s)
{
    const lanes x = decode_int8(index, (const uint8_t *)codes + s.at, s.count,
                                float_bits(scales[s.at / HALFSTEP_INT8_BLOCK]));
    /* Code 0 stands for the top, so the padding of a tail has to be cleared. */
    return without_padding(x, s);
}

KERNEL lanes load_moment(const void *values, const float *scales, halfstep_moments format,
                         int index, span s)
{
    if (format == HALFSTEP_MOMENTS_INT8)
        return load_int8_moment(values, scales, index, s);
    return load_floats(values, format == HALFSTEP_MOMENTS_BF16 ? HALFSTEP_BF16 : HALFSTEP_FP32, s);
}

/* For the formats that need no block. */
KERNEL void store_moment(void *values, halfstep_moments format, span s, lanes x, words dither)
{
    if (format == HALFSTEP_MOMENTS_BF16)
        store_floats(values, HALFSTEP_BF16, s, dither_bf16(x, dither));
    else
        store_floats(values, HALFSTEP_FP32, s, x);
}

#endif
