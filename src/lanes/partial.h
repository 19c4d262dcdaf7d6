/* Loads and stores of the first `count` lanes on a CPU, from the target's whole-vector ones. A tail
 * goes through a padded copy, so it runs the same arithmetic as a body and touches nothing more. */
#ifndef HALFSTEP_LANES_PARTIAL_H
#define HALFSTEP_LANES_PARTIAL_H

KERNEL const void *padded_source(words *padding, const void *from, size_t width, size_t count)
{
    if (count == LANE_COUNT)
        return from;
    *padding = words_all(0);
    return memcpy(padding, from, count * width);
}

KERNEL void *padded_target(words *padding, void *to, size_t count)
{
    return count == LANE_COUNT ? to : padding;
}

KERNEL void unpad(const words *padding, void *to, size_t width, size_t count)
{
    if (count != LANE_COUNT)
        memcpy(to, padding, count * width);
}

/* Elements of `width` 1, 2 or 4 bytes, zero-extended. Missing lanes are zero. */
KERNEL words words_load(const void *from, size_t width, size_t count)
{
    words padding;
    return vector_load(padded_source(&padding, from, width, count), width);
}

/* 16-bit elements, into the words' high halves. */
KERNEL words words_load_high(const void *from, size_t count)
{
    words padding;
    return vector_load_high(padded_source(&padding, from, 2, count));
}

/* Elements of 1 or 2 bytes, sign-extended. */
KERNEL words words_load_signed(const void *from, size_t width, size_t count)
{
    words padding;
    return vector_load_signed(padded_source(&padding, from, width, count), width);
}

KERNEL lanes lanes_load_f16(const void *from, size_t count)
{
    words padding;
    return vector_load_f16(padded_source(&padding, from, 2, count));
}

/* Keeps the low `width` bytes of each word. */
KERNEL void words_store(void *to, words x, size_t width, size_t count)
{
    words padding;
    vector_store(padded_target(&padding, to, count), x, width);
    unpad(&padding, to, width, count);
}

KERNEL void words_store_high(void *to, words x, size_t count)
{
    words padding;
    vector_store_high(padded_target(&padding, to, count), x);
    unpad(&padding, to, 2, count);
}

KERNEL void lanes_store_f16(void *to, lanes x, size_t count)
{
    words padding;
    vector_store_f16(padded_target(&padding, to, count), x);
    unpad(&padding, to, 2, count);
}

KERNEL lanes lanes_round_f16(lanes x)
{
    uint16_t halves[LANE_COUNT];
    vector_store_f16(halves, x);
    return vector_load_f16(halves);
}

#endif
