/* A CUDA thread holds 8 values, which makes one 128-bit access of a 16-bit array. C++ only. */
#ifndef HALFSTEP_LANES_CUDA_H
#define HALFSTEP_LANES_CUDA_H

#include <cuda_fp16.h>

#define LANE_COUNT 8
#define EACH_LANE(i) _Pragma("unroll") for (unsigned i = 0; i < LANE_COUNT; i++)

/* A scalar converts to 8 copies, so it may stand on either side of an operator. */
template <typename T> struct eight {
    T at[LANE_COUNT];
    eight() = default;
    __device__ __forceinline__ eight(T value)
    {
        EACH_LANE(i) at[i] = value;
    }
};
typedef eight<float> lanes;
typedef eight<uint32_t> words;

#define LANEWISE(result, signature, expression)                                                    \
    KERNEL result signature                                                                        \
    {                                                                                              \
        result out;                                                                                \
        EACH_LANE(i) out.at[i] = (expression);                                                     \
        return out;                                                                                \
    }

/* These intrinsics are never fused or approximated. Unlike a CPU, they drop a NaN's payload. */
LANEWISE(lanes, operator+(lanes a, lanes b), __fadd_rn(a.at[i], b.at[i]))
LANEWISE(lanes, operator-(lanes a, lanes b), __fsub_rn(a.at[i], b.at[i]))
LANEWISE(lanes, operator*(lanes a, lanes b), __fmul_rn(a.at[i], b.at[i]))
LANEWISE(lanes, operator/(lanes a, lanes b), __fdiv_rn(a.at[i], b.at[i]))
LANEWISE(lanes, lanes_sqrt(lanes x), __fsqrt_rn(x.at[i]))

LANEWISE(words, operator+(words a, words b), a.at[i] + b.at[i])
LANEWISE(words, operator-(words a, words b), a.at[i] - b.at[i])
LANEWISE(words, operator*(words a, words b), a.at[i] * b.at[i])
LANEWISE(words, operator&(words a, words b), a.at[i] & b.at[i])
LANEWISE(words, operator|(words a, words b), a.at[i] | b.at[i])
LANEWISE(words, operator^(words a, words b), a.at[i] ^ b.at[i])
LANEWISE(words, operator~(words x), ~x.at[i])
LANEWISE(words, operator<<(words x, int bits), x.at[i] << bits)
LANEWISE(words, operator>>(words x, int bits), x.at[i] >> bits)

LANEWISE(words, lanes_bits(lanes x), __float_as_uint(x.at[i]))
LANEWISE(lanes, lanes_from_bits(words x), __uint_as_float(x.at[i]))
LANEWISE(words, words_all(uint32_t value), value)
LANEWISE(words, words_indices(), i)
LANEWISE(words, lanes_is_zero(lanes x), x.at[i] == 0 ? ~0U : 0)
LANEWISE(words, words_less(words a, words b), (int32_t)a.at[i] < (int32_t)b.at[i] ? ~0U : 0)
LANEWISE(words, words_equal(words a, words b), a.at[i] == b.at[i] ? ~0U : 0)
LANEWISE(words, words_min(words a, words b), (uint32_t)min((int32_t)a.at[i], (int32_t)b.at[i]))
LANEWISE(words, words_max(words a, words b), (uint32_t)max((int32_t)a.at[i], (int32_t)b.at[i]))
LANEWISE(words, words_select(words mask, words if_set, words otherwise),
         mask.at[i] != 0 ? if_set.at[i] : otherwise.at[i])

KERNEL bool words_any(words mask)
{
    uint32_t any = 0;
    EACH_LANE(i) any |= mask.at[i];
    return any != 0;
}

KERNEL uint32_t words_largest(words x)
{
    uint32_t largest = 0;
    EACH_LANE(i) largest = max(largest, x.at[i]);
    return largest;
}

KERNEL uint32_t words_count(words mask)
{
    uint32_t count = 0;
    EACH_LANE(i) count += mask.at[i] & 1;
    return count;
}

/* As a count: every lane, at an address that the caller knows to be aligned. With no test between
 * them, a thread's loads are all in flight together. */
#define ALIGNED_LANES (LANE_COUNT + 1)

KERNEL bool takes_wide_access(const void *address, size_t width, size_t count)
{
    return count == ALIGNED_LANES ||
           (count == LANE_COUNT && (uintptr_t)address % (width == 1 ? 8 : 16) == 0);
}

/* The default caching, by intrinsics that the compiler cannot split into narrower accesses. */
KERNEL words load_wide(const void *from, size_t width)
{
    words x;
    if (width == 1) {
        const uint2 packed = __ldca((const uint2 *)from);
        EACH_LANE(i) x.at[i] = (i < 4 ? packed.x : packed.y) >> i % 4 * 8 & 0xFFU;
        return x;
    }
    const uint4 low = __ldca((const uint4 *)from);
    const uint4 high = width == 4 ? __ldca((const uint4 *)from + 1) : low;
    const uint32_t packed[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    EACH_LANE(i) x.at[i] = width == 4 ? packed[i] : packed[i / 2] >> i % 2 * 16 & 0xFFFFU;
    return x;
}

KERNEL void store_wide(void *to, words x, size_t width)
{
    uint32_t packed[4] = {0, 0, 0, 0};
    if (width == 1) {
        EACH_LANE(i) packed[i / 4] |= (x.at[i] & 0xFFU) << i % 4 * 8;
        __stwb((uint2 *)to, make_uint2(packed[0], packed[1]));
    } else if (width == 2) {
        EACH_LANE(i) packed[i / 2] |= (x.at[i] & 0xFFFFU) << i % 2 * 16;
        __stwb((uint4 *)to, make_uint4(packed[0], packed[1], packed[2], packed[3]));
    } else {
        __stwb((uint4 *)to, make_uint4(x.at[0], x.at[1], x.at[2], x.at[3]));
        __stwb((uint4 *)to + 1, make_uint4(x.at[4], x.at[5], x.at[6], x.at[7]));
    }
}

template <typename T> KERNEL words load_each(const T *from, size_t count)
{
    words x;
    EACH_LANE(i) x.at[i] = i < count ? from[i] : 0;
    return x;
}

template <typename T> KERNEL void store_each(T *to, words x, size_t count)
{
    EACH_LANE(i) if (i < count) to[i] = (T)x.at[i];
}

KERNEL words words_load(const void *from, size_t width, size_t count)
{
    if (takes_wide_access(from, width, count))
        return load_wide(from, width);
    if (width == 1)
        return load_each((const uint8_t *)from, count);
    return width == 2 ? load_each((const uint16_t *)from, count)
                      : load_each((const uint32_t *)from, count);
}

KERNEL void words_store(void *to, words x, size_t width, size_t count)
{
    if (takes_wide_access(to, width, count))
        store_wide(to, x, width);
    else if (width == 1)
        store_each((uint8_t *)to, x, count);
    else if (width == 2)
        store_each((uint16_t *)to, x, count);
    else
        store_each((uint32_t *)to, x, count);
}

KERNEL words words_load_high(const void *from, size_t count)
{
    return words_load(from, 2, count) << 16;
}

KERNEL words words_load_signed(const void *from, size_t width, size_t count)
{
    const uint32_t sign = width == 1 ? 0x80U : 0x8000U;
    return (words_load(from, width, count) ^ sign) - sign;
}

KERNEL void words_store_high(void *to, words x, size_t count)
{
    words_store(to, x >> 16, 2, count);
}

/* The hardware gives one NaN for all. A CPU keeps the sign and payload, and so do these. */
KERNEL float widen_f16(uint32_t half)
{
    const float wide = __half2float(__ushort_as_half((uint16_t)half));
    return wide == wide ? wide : __uint_as_float((uint32_t)(int16_t)half << 13 | 0x7FC00000U);
}

KERNEL uint32_t narrow_f16(float x)
{
    const uint32_t bits = __float_as_uint(x);
    const uint32_t nan = (bits >> 16 & 0x8000U) | 0x7E00U | (bits >> 13 & 0x3FFU);
    return x == x ? __half_as_ushort(__float2half_rn(x)) : nan;
}

LANEWISE(lanes, lanes_round_f16(lanes x), widen_f16(narrow_f16(x.at[i])))
LANEWISE(lanes, lanes_from_f16(words halves), widen_f16(halves.at[i]))
LANEWISE(words, lanes_to_f16(lanes x), narrow_f16(x.at[i]))

KERNEL lanes lanes_load_f16(const void *from, size_t count)
{
    return lanes_from_f16(words_load(from, 2, count));
}

KERNEL void lanes_store_f16(void *to, lanes x, size_t count)
{
    words_store(to, lanes_to_f16(x), 2, count);
}

#endif
