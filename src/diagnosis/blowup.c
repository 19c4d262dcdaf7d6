#include "diagnosis/blowup.h"

#include <math.h>

/* The unit that a rise of the loss is measured in. Near zero a ratio means nothing, so a quarter of
 * what the run has gained is the least, or its noise. */
static double loss_unit(const trend *loss)
{
    return fmax(fmax(fabs(loss->level), loss->noise), 0.25 * (loss->start - loss->level));
}

static bool leapt(const trend *norm, double to)
{
    return norm->high >= 2 && to - norm->level >= fmax(log(3.0), 6.0 * norm->noise);
}

void halfstep_blowup_add(blowup *watch, const point *loss, const point *log_norm)
{
    if (log_norm) {
        if (watch->norm.high == 0)
            watch->loss_at_onset = watch->loss.level;
        halfstep_trend_add(&watch->norm, *log_norm, log(3.0),
                           halfstep_trend_risen(&watch->norm, log(1000.0)));
    }
    if (loss) {
        watch->loss_is_signed |= loss->value < 0.0;
        double margin = fmax(0.25 * loss_unit(&watch->loss), 3.0 * watch->loss.noise);
        halfstep_trend_add(&watch->loss, *loss, margin, halfstep_blowup_of_loss(watch, 1.0));
    }
    if (watch->loss.high == 0) {
        watch->norm_leapt = 0;
    } else if (!watch->norm_leapt && leapt(&watch->norm, halfstep_trend_now(&watch->norm))) {
        watch->norm_leapt = 1;
        watch->norm_onset = watch->norm.first;
    }
}

/* How many units the loss must rise by. A GAN's wanders by several times its size, so little is
 * enough only where the norm leapt too, or the loss had been falling or quiet. */
static double units_to_rise(const blowup *watch)
{
    const trend *loss = &watch->loss;
    bool had_fallen = loss->start > 1.5 * loss->level + 6.0 * loss->noise;
    bool was_quiet = loss->noise <= 0.05 * loss->level && loss->settled >= 3 &&
                     loss->high <= 3 * loss->settled; /* or the quiet was too brief to trust */
    bool was_steady = loss->settled >= 10 && loss->noise <= 0.1 * loss->level;
    if (watch->loss_is_signed)
        return 1000.0;
    if (watch->norm_leapt || (had_fallen && watch->norm.count == 0))
        return was_quiet ? 0.6 : 1.0; /* the level creeps up behind a doubling loss */
    if (was_quiet && (loss->settled >= 30 || halfstep_trend_climbing(loss)))
        return 1.5;
    return had_fallen || (was_steady && watch->norm.count == 0) ? 3.0 : 9.0;
}

bool halfstep_blowup_of_loss(const blowup *watch, double strictness)
{
    const trend *loss = &watch->loss;
    return halfstep_trend_risen(loss, strictness * units_to_rise(watch) * loss_unit(loss));
}

/* In a log with long intervals, two records are already many steps. */
static bool rose_over_two_intervals(const trend *norm, double ratio)
{
    return norm->high == 2 && norm->high_in_a_row == 2 &&
           norm->peak.step - norm->first.step >= 10.0 && leapt(norm, halfstep_trend_now(norm)) &&
           norm->peak.value - norm->level >= log(3.0 * ratio);
}

bool halfstep_blowup_of_norm(const blowup *watch, double strictness)
{
    /* Gradients often grow as a model starts to learn, and swing widely once it has converged. */
    bool learning = watch->loss.count > 0 &&
                    halfstep_trend_now(&watch->loss) < 0.95 * fabs(watch->loss_at_onset);
    bool far_below_start = halfstep_trend_now(&watch->norm) < watch->norm.start - log(10.0);
    double ratio = learning ? 1000.0 : 10.0;
    return !far_below_start && (halfstep_trend_risen(&watch->norm, log(strictness * ratio)) ||
                                rose_over_two_intervals(&watch->norm, strictness * ratio));
}

bool halfstep_blowup_begun(const blowup *watch)
{
    const trend *norm = &watch->norm;
    const trend *loss = &watch->loss;
    double distance = fmin(1.0, units_to_rise(watch)) * loss_unit(loss);
    return leapt(norm, norm->peak.value) ||
           (loss->high >= 2 && !watch->loss_is_signed &&
            loss->peak.value - loss->level >= fmax(distance, 6.0 * loss->noise));
}
