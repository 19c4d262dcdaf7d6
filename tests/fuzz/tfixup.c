/* Any description of a T-Fixup matrix. */
#include "input.h"

void fuzz_tfixup(input *in)
{
    halfstep_tfixup t = {.struct_size = one_in(in, 16) ? choose(in, sizeof t) : sizeof t};
    t.role = choose(in, 10);
    t.stack = choose(in, 3);
    t.layers = (uint64_t)any_count(in);
    t.fan_in = (uint64_t)any_count(in);
    t.fan_out = (uint64_t)any_count(in);
    const uint64_t size = choose(in, 64), seed = any_bits(in, 8);
    float *values = malloc(size * sizeof *values + 1);
    holds(values);
    fill_value(values, HALFSTEP_FP32, size, NAN);

    char why[HALFSTEP_MESSAGE_SIZE];
    const bool filled = halfstep_tfixup_fill(&t, seed, values, size, why) == HALFSTEP_OK;
    const double gain = halfstep_tfixup_gain(&t);
    holds(filled ? !why[0] && gain >= 0 && gain <= 1 : why[0] && isnan(gain));
    for (uint64_t i = 0; i < size; i++)
        holds(filled ? isfinite(values[i]) : isnan(values[i]));
    free(values);
}
