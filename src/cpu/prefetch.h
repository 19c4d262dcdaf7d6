/* Hardware prefetchers stop at each page, and lose track of a step's many streams. */
#ifndef HALFSTEP_CPU_PREFETCH_H
#define HALFSTEP_CPU_PREFETCH_H

#include "lanes/inline.h"

#define CACHE_LINE 64

/* How many bytes ahead the loops ask. On Zen 3 and Zen 5, a factor of two either way makes little
 * difference. */
#define UPDATE_AHEAD 1024
#define SCAN_AHEAD 2048

/* The line may lie beyond the array: a prefetch cannot fault, and integer arithmetic keeps the
 * address from being undefined. */
KERNEL void prefetch_line(const void *array, uint64_t byte)
{
    __builtin_prefetch((const void *)((uintptr_t)array + byte)); /* NOLINT(*-no-int-to-ptr) */
}

/* For a constant number of bytes. */
KERNEL void prefetch(const void *array, uint64_t first_byte, size_t bytes)
{
    UNROLLED
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE)
        prefetch_line(array, first_byte + offset);
}

#endif
