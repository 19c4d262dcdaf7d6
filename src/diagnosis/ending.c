#include "diagnosis/ending.h"

#include <math.h>

#include "diagnosis/rise.h"

#define HUGE_LOSS 1e6
#define TINY_LOSS 1e-10
#define HUGE_NORM 1e9    /* even for one that is logged with its loss scale */
#define ABSURD_LOSS 1e20 /* beyond even a squared error in raw units */

typedef struct window {
    size_t length;
    point at[ENDING_LOSSES]; /* oldest first */
} window;

static window last_losses(const course *past)
{
    window last = {.length = past->loss_count < ENDING_LOSSES ? past->loss_count : ENDING_LOSSES};
    for (size_t i = 0; i < last.length; i++)
        last.at[i] = past->last[(past->loss_count - last.length + i) % ENDING_LOSSES];
    return last;
}

/* The lower median of the finite values, or NaN if there is none. */
static double median(const window *last, size_t first)
{
    double sorted[ENDING_LOSSES];
    size_t length = 0;
    for (size_t i = first; i < last->length; i++) {
        const double value = last->at[i].value;
        if (!isfinite(value))
            continue;
        size_t at = length++;
        for (; at > 0 && sorted[at - 1] > value; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = value;
    }
    return length > 0 ? sorted[(length - 1) / 2] : (double)NAN;
}

/* Each outlier must be followed by an ordinary value for each of its powers of ten. */
static lapse find_outlier(const window *last, const curve *losses)
{
    const double usual = median(last, 0);
    const curve scale = {.unit = losses->is_signed ? fmax(fabs(usual), 1.0) : 50.0 * losses->unit};
    const double sigma = halfstep_curve_scatter(losses, (stretch){0, losses->count}).sigma;
    const double least = fmax(log(10.0), 4.0 * fmin(sigma, 1.0));
    lapse found = {.kind = LAPSE_NONE};
    double owed = 0.0, cost = 0.0;
    bool has_begun = false; /* high first values are the run's descent */
    for (size_t i = 0; i < last->length; i++) {
        const point at = last->at[i];
        const double size = !isfinite(at.value) ? log(1e3)
                                                : halfstep_curve_height(&scale, at.value) -
                                                      halfstep_curve_height(&scale, usual);
        const bool is_outlier = !isfinite(at.value) || (has_begun && size > least);
        has_begun |= size <= least;
        if (is_outlier && owed <= 0.0)
            found = (lapse){LAPSE_OUTLIER, {.value = usual}, at, at, usual};
        const double burst = is_outlier ? fmax(cost, round(size / log(10.0))) : 0.0;
        owed = is_outlier ? fmax(owed, 0.0) + burst - cost : owed - 1.0;
        cost = burst;
    }
    return owed > 0.0 ? found : (lapse){.kind = LAPSE_NONE};
}

/* A loss that has converged may repeat, as may one that is logged with few digits. */
static lapse find_stuck(const window *last, const curve *losses)
{
    const point end = last->at[last->length - 1];
    size_t first = last->length - 1;
    while (first > 0 && last->at[first - 1].value == end.value)
        first--;
    const size_t repeats = last->length - first;
    const double fourth_digit = pow(10.0, floor(log10(fabs(end.value))) - 3.0);
    const bool is_round = !(fabs(remainder(end.value, fourth_digit)) > 1e-3 * fourth_digit);
    const bool fell_to_zero = first > 0 ? last->at[first - 1].value >= 0.05 : losses->count == 0;
    const bool is_stuck =
        end.value == 0.0 ? fell_to_zero && repeats >= (first == 0 ? 2 : 3)
                         : repeats >= 3 && !is_round && end.value >= losses->readings[0].at.value;
    return (lapse){
        is_stuck ? LAPSE_STUCK : LAPSE_NONE, {.tag = 0}, last->at[first], end, end.value};
}

static lapse extreme(const curve *values, double now)
{
    const reading *each = values->readings;
    size_t first = values->count - 1;
    while (first > 0 && fabs(log(fabs(each[first - 1].at.value / now))) < log(1e6))
        first--;
    return (lapse){LAPSE_EXTREME, each[0].at, each[first].at, each[values->count - 1].at, now};
}

static lapse find_extreme(const window *last, const curve *losses)
{
    const double now = median(last, last->length / 2);
    const double start = losses->count ? fabs(losses->readings[0].at.value) : 0.0;
    const bool is_huge = fabs(now) >= fmin(fmax(HUGE_LOSS, 0.9 * start), ABSURD_LOSS);
    const bool is_tiny = now > 0.0 && fmax(now, start) < TINY_LOSS;
    return is_huge || is_tiny ? extreme(losses, now) : (lapse){.kind = LAPSE_NONE};
}

static lapse lapse_of(const curve *values, rise found)
{
    if (found.certainty == RISE_NONE)
        return (lapse){.kind = LAPSE_NONE};
    const reading *each = values->readings;
    point before = each[found.risen.first - 1].at;
    /* The base may reach into the rise, which is no part of the level that it rose from. */
    const bool overlaps =
        found.base.first < found.risen.first && found.risen.first < found.base.end;
    const stretch base = {found.base.first, overlaps ? found.risen.first : found.base.end};
    before.value = halfstep_curve_value(values, halfstep_curve_mean(values, base));
    return (lapse){LAPSE_RISE, before, each[found.risen.first].at, each[found.peak].at,
                   each[values->count - 1].at.value};
}

/* The readings up to a step. */
static curve until(curve values, double step)
{
    while (values.count > 0 && values.readings[values.count - 1].at.step > step)
        values.count--;
    return values;
}

/* How much higher the loss is from `step` on than just before it. */
static double change_of_loss(const curve *losses, double step)
{
    const size_t first = until(*losses, step - 1.0).count, length = (losses->count - first + 1) / 2;
    if (first == 0 || length == 0)
        return 0.0;
    const stretch before = stretch_before(first, length);
    return halfstep_curve_mean(losses, (stretch){losses->count - length, losses->count}) -
           halfstep_curve_mean(losses, before);
}

/* Whether most of a rise came within a few readings. */
static bool is_sudden(const curve *values, rise found)
{
    const size_t first = found.risen.first, few = ENDING_LOSSES;
    const stretch before = stretch_before(first, few);
    const stretch after = {first, first + few < values->count ? first + few : values->count};
    return halfstep_curve_mean(values, after) - halfstep_curve_mean(values, before) > log(4.0);
}

/* Gradients often grow as a model learns, and an adapter's grow from nothing. So a norm must rise
 * further if it does so slowly, or while the loss falls. */
static certainty certainty_alone(const course *past, rise norm)
{
    if (norm.certainty == RISE_NONE)
        return RISE_NONE;
    const curve *norms = &past->norms;
    const double length = stretch_length(norm.risen);
    const double change = change_of_loss(&past->losses, norms->readings[norm.risen.first].at.step);
    const double leap = norms->readings[norm.peak].height - halfstep_curve_mean(norms, norm.base);
    const bool learns = change < -0.03;
    const bool suffers = change > log(1.2) && norm.size > log(5.0);
    const double least = learns ? 1000.0 : is_sudden(norms, norm) ? 10.0 : 100.0;
    const bool is_large = leap > log(least) && norm.size > log(0.5 * least);
    if (length >= 2.0 && (suffers || (norm.certainty == RISE_PROVED && is_large)))
        return RISE_PROVED;
    const double doubtful = length > ENDING_LOSSES ? 0.2 * least : learns ? 10.0 : 4.0;
    return norm.size > log(fmax(doubtful, 4.0)) ? RISE_LIKELY : RISE_NONE;
}

static bool has_lasted(rise found)
{
    return found.certainty != RISE_NONE && stretch_length(found.risen) >= 2.0;
}

/* Each vouches for the other, and an outright failure for either. */
static bool has_diverged(rise loss, rise norm, bool failed)
{
    const bool rose = loss.certainty != RISE_NONE;
    return loss.certainty == RISE_PROVED || (has_lasted(norm) && (rose || failed)) ||
           (failed && (has_lasted(loss) || (rose && loss.size > log(3.0))));
}

/* A norm that drifted up long before a step has nothing to do with what happened there. */
static rise if_recent(const curve *norms, rise norm, double step)
{
    const bool is_recent = norm.risen.first + ENDING_LOSSES >= until(*norms, step).count;
    return is_recent ? norm : (rise){.certainty = RISE_NONE};
}

/* A curriculum, or a term that is phased in, raises a loss too. But it takes back little of what
 * the run has gained, and does not overshoot as a blow-up does. */
static bool is_mild(const curve *losses, rise found)
{
    if (found.certainty == RISE_NONE || !is_positive_loss(losses))
        return false;
    const size_t quarter = (found.risen.end - found.risen.first) / 4;
    const stretch last = stretch_before(losses->count, quarter > 3 ? quarter : 3);
    const double low = halfstep_curve_mean(losses, found.base);
    const double high = fmax(low + found.size, halfstep_curve_mean(losses, last));
    const stretch first = {0, 1 + losses->count / 300};
    const double start = halfstep_curve_value(losses, halfstep_curve_mean(losses, first));
    const double from = halfstep_curve_value(losses, low), to = halfstep_curve_value(losses, high);
    const reading *peak = &losses->readings[found.peak];
    const double sigma = halfstep_curve_scatter(losses, found.risen).sigma;
    const bool overshot = peak->height - high > log(1.5) + 4.0 * sigma || peak->at.value >= start;
    return !overshot && to - from < 0.25 * (start - from) && to < fmax(30.0 * from, 0.5);
}

static ending find_rises(const course *past, bool failed)
{
    const curve *losses = &past->losses, *norms = &past->norms;
    const rise loss = halfstep_find_rise(losses);
    ending found = {.loss = lapse_of(losses, loss)};
    const double onset = loss.certainty == RISE_NONE ? past->step : found.loss.first.step;

    rise norm = halfstep_find_rise(norms);
    const certainty alone = certainty_alone(past, norm);
    if (alone == RISE_NONE)
        norm = if_recent(norms, norm, onset);
    if (!failed && is_mild(losses, loss))
        found.has_diverged = alone == RISE_PROVED && is_sudden(norms, norm);
    else
        found.has_diverged = alone == RISE_PROVED || has_diverged(loss, norm, failed);
    if (found.has_diverged || alone != RISE_NONE)
        found.norm = lapse_of(norms, norm);
    if (found.has_diverged && (found.norm.kind == LAPSE_NONE || found.norm.first.step > onset)) {
        /* The norm may have leapt with the loss, and calmed since, for good or for a while. */
        const curve early = until(*norms, onset);
        const lapse leap = lapse_of(&early, if_recent(&early, halfstep_find_rise(&early), onset));
        found.norm = leap.kind != LAPSE_NONE ? leap : found.norm;
    }
    /* Where no norm was finite as the loss rose, the loss dates the rise. */
    if (found.loss.kind != LAPSE_NONE && found.norm.before.step < onset &&
        onset < found.norm.first.step)
        found.norm.first = found.loss.first;
    return found;
}

ending halfstep_course_ending(course *past, bool failed)
{
    const curve *losses = &past->losses, *norms = &past->norms;
    halfstep_curve_measure(&past->losses);
    halfstep_curve_measure(&past->norms);
    ending found = find_rises(past, failed);

    const window last = last_losses(past);
    if (last.length > 0 && !found.has_diverged) {
        const lapse level = find_extreme(&last, losses);
        found.has_diverged = level.kind != LAPSE_NONE && fabs(level.now) >= ABSURD_LOSS;
        const lapse others[] = {level, find_outlier(&last, losses), find_stuck(&last, losses)};
        for (size_t i = 0; found.loss.kind == LAPSE_NONE && i < sizeof others / sizeof *others; i++)
            found.loss = others[i];
    }
    const double now = norms->count ? norms->readings[norms->count - 1].at.value : 0.0;
    if (found.norm.kind == LAPSE_NONE && now >= HUGE_NORM)
        found.norm = extreme(norms, now);
    return found;
}
