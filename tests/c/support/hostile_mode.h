/* A floating-point mode that a caller might leave behind. */
#ifndef HALFSTEP_TESTS_HOSTILE_MODE_H
#define HALFSTEP_TESTS_HOSTILE_MODE_H

#include "numbers.h"

#include <fenv.h>

/* Rounds upwards, flushes subnormals on input and output, and on x86 traps. */
static inline void set_hostile_mode(void)
{
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
#elif defined(__aarch64__)
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

/* Results that differ between the default mode and any part of the hostile one. */
static inline uint32_t probe_mode(void)
{
    static volatile float one = 1, tiny = 0x1p-30F, subnormal = 0x1p-140F;
    volatile float results[] = {one + tiny, subnormal / tiny, 0x1p-110F * tiny};
    uint32_t signature = 0;
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        float result = results[i];
        signature = signature * 31 + load_bits(&result, HALFSTEP_FP32, 0);
    }
    return signature;
}

/* Makes the call in that mode, in which on x86 even an inexact result traps. */
#define IN_HOSTILE_MODE(call)                                                                      \
    do {                                                                                           \
        set_hostile_mode();                                                                        \
        const uint32_t mode = probe_mode();                                                        \
        trap_on_inexact(1);                                                                        \
        call;                                                                                      \
        trap_on_inexact(0);                                                                        \
        const uint32_t mode_after = probe_mode();                                                  \
        fesetenv(FE_DFL_ENV);                                                                      \
        assert_int_equal(mode_after, mode);                                                        \
    } while (0)

static inline void trap_on_inexact(__attribute__((unused)) int on)
{
#if defined(__x86_64__)
    feclearexcept(FE_ALL_EXCEPT);
    (on ? feenableexcept : fedisableexcept)(FE_INEXACT);
#endif
}

#endif
