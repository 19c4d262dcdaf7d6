/* Making and checking scalers. How one moves is in kernel/scaler.h. */
#include "kernel/scaler.h"
#include "cpu/float_mode.h"
#include "step/descriptions.h"

halfstep_scaler halfstep_dynamic_scaler(float first_scale)
{
    return (halfstep_scaler){.scale = first_scale,
                             .growth_factor = 2,
                             .backoff_factor = 0.5,
                             .growth_interval = 2000,
                             .hysteresis = 1,
                             .min_scale = fmin(0x1p-14, first_scale),
                             .max_scale = fmax(0x1p24, first_scale)};
}

halfstep_scaler halfstep_fixed_scaler(float scale)
{
    halfstep_scaler scaler = halfstep_dynamic_scaler(scale);
    scaler.growth_factor = scaler.backoff_factor = 1;
    return scaler;
}

double halfstep_loss_factor(const halfstep_scaler *scaler, double sample_size)
{
    const fenv_t callers = enter_default_float_mode();
    /* Volatile, so that the division is not moved out of the default mode. */
    const volatile double divisor = sample_size;
    const volatile double factor = (scaler ? scaler->scale : 1) / divisor;
    restore_float_mode(&callers);
    return factor;
}

const char *halfstep_scaler_problem(const halfstep_scaler *s)
{
    if (!s)
        return "the scaler is NULL.";
    if (s->growth_interval == 0 && s->hysteresis == 0)
        return "the scaler's settings are zero. Start from halfstep_dynamic_scaler(65536), or from "
               "halfstep_fixed_scaler.";
    if (!(s->scale >= FLT_MIN && s->scale <= FLT_MAX))
        return "the scaler's scale must be a finite number above 0, such as 65536.";
    if (!(s->growth_factor >= 1 && s->growth_factor <= FLT_MAX))
        return "the scaler's growth_factor must be a finite number, 1 or more.";
    if (!(s->backoff_factor > 0 && s->backoff_factor <= 1))
        return "the scaler's backoff_factor must be above 0, and at most 1.";
    if (s->growth_interval < 1)
        return "the scaler's growth_interval must be 1 or more.";
    if (s->hysteresis < 1)
        return "the scaler's hysteresis must be 1 or more.";
    if (!(s->min_scale > 0 && s->min_scale <= s->max_scale && s->max_scale <= FLT_MAX))
        return "the scaler's min_scale must be above 0 and at most its max_scale, which must be "
               "finite.";
    if (s->clean_steps < 0 || s->tolerated_overflows < 0 || s->pending < SAW_NOTHING ||
        s->pending > SAW_OVERFLOW)
        return "the scaler's counters are damaged. Start from halfstep_dynamic_scaler.";
    if (!halfstep_all_zero(s->reserved, sizeof s->reserved))
        return "the scaler's reserved words are not zero. Start from halfstep_dynamic_scaler, "
               "or use a library as new as the one that made it.";
    return NULL;
}
