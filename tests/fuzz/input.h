/* Reads a fuzzer's bytes as choices. Past their end every choice is 0, which is the ordinary one.
 */
#ifndef HALFSTEP_FUZZ_INPUT_H
#define HALFSTEP_FUZZ_INPUT_H

#include "support/numbers.h"

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct input {
    const uint8_t *next, *end;
} input;

#define holds(condition) ((condition) ? (void)0 : broken(__FILE__, __LINE__, #condition))

__attribute__((noreturn)) static inline void broken(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: the contract is broken: %s\n", file, line, what);
    abort();
}

static inline bool has_more(const input *in)
{
    return in->next < in->end;
}

/* From 0 to count - 1, for a count of at most 256. */
static inline unsigned choose(input *in, size_t count)
{
    return has_more(in) ? (unsigned)(*in->next++ % count) : 0;
}

#define ONE_OF(in, array) ((array)[choose(in, COUNT_OF(array))])

static inline bool one_in(input *in, unsigned count)
{
    return choose(in, count) == count - 1;
}

static inline uint64_t any_bits(input *in, int bytes)
{
    uint64_t bits = 0;
    while (bytes-- > 0)
        bits = bits << 8 | choose(in, 256);
    return bits;
}

static inline double any_number(input *in)
{
    static const double edges[] = {
        1,        0,        -0.0,   0.5,     0.9,     1e-3,        1e-8,     2,       -1,
        65504,    65536,    0x1p63, 0x1p62,  1e-30,   1 - 0x1p-53, FLT_MIN,  FLT_MAX, NAN,
        INFINITY, -FLT_MAX, 1e-300, DBL_MAX, 0x1p-24, 0x1p-1074,   0x1p-149, 1e30};
    if (!one_in(in, 4))
        return ONE_OF(in, edges);
    const uint64_t bits = any_bits(in, 3) << 40;
    double number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static inline int64_t any_count(input *in)
{
    static const int64_t edges[] = {-1,
                                    INT64_C(1) << 53,
                                    (INT64_C(1) << 53) + 1,
                                    INT64_MAX / 4,
                                    INT64_MAX,
                                    INT64_MAX - 1,
                                    INT64_MIN,
                                    100000};
    return one_in(in, 4) ? ONE_OF(in, edges) : choose(in, 64);
}

void fuzz_step(input *in);
void fuzz_history(input *in);
void fuzz_tfixup(input *in);

#endif
