#include "diagnosis/rise.h"

#include <math.h>

enum { FOOT_READINGS = 15, BLOCKS = 40, SHORTEST_BLOCK = 4 };

static void keep_best(trial *best, trial next)
{
    const certainty known = best->certainty, sure = next.certainty;
    if (sure > known || (sure == known && next.margin > best->margin))
        *best = next;
}

/* A run with a cyclic learning rate or unshuffled data has risen and come back before. */
static double largest_outlived(const curve *values, size_t length, size_t end)
{
    double lowest = INFINITY, highest = 0.0, largest = 0.0;
    for (size_t first = 0; first + length <= end; first++) {
        const double mean = halfstep_curve_mean(values, (stretch){first, first + length});
        lowest = fmin(lowest, mean);
        highest = fmax(highest, mean - lowest);
        if (mean - lowest <= 0.3 * highest)
            largest = highest;
    }
    return largest;
}

static stretch lowest_before(const curve *values, size_t length, size_t end)
{
    stretch lowest = {0, length};
    for (stretch next = lowest; next.end <= end; next.first++, next.end++) {
        if (halfstep_curve_mean(values, next) <= halfstep_curve_mean(values, lowest))
            lowest = next;
    }
    return lowest;
}

/* The reading from which the curve is, on the whole, `margin` above the base. */
static size_t crossing(const curve *values, stretch base, double margin, double sigma)
{
    const double line = halfstep_curve_mean(values, base) + margin;
    /* So that an old spike counts for little. */
    const double most = fmax(2.0 * margin, 3.0 * sigma);
    size_t first = values->count - 1;
    double sum = 0.0, best = 0.0;
    for (size_t i = values->count - 1; i > base.first; i--) {
        sum += fmax(-most, fmin(values->readings[i].height - line, most));
        if (sum > best) {
            best = sum;
            first = i;
        }
    }
    return first;
}

static size_t peak_from(const curve *values, size_t first)
{
    size_t peak = first;
    for (size_t i = first; i < values->count; i++) {
        if (values->readings[i].height > values->readings[peak].height)
            peak = i;
    }
    return peak;
}

/* The base that shows a rise best may lie partway up it, so this follows it down to its foot. */
static rise followed_down(const curve *values, trial best)
{
    rise found = {.certainty = best.certainty, .base = best.base, .size = best.size};
    const double beyond_noise = fmax(fmax(3.0 * best.sigma, log(1.25)), 0.15 * found.size);
    const double margin =
        values->is_loss ? fmin(beyond_noise, fmin(0.5 * found.size, log(2.5))) : log(3.0);
    size_t first = crossing(values, found.base, margin, best.sigma);
    while (first > 1) {
        const stretch foot = stretch_before(first - 1, FOOT_READINGS);
        const size_t earlier = crossing(values, foot, margin, best.sigma);
        const double drop =
            halfstep_curve_mean(values, found.base) - halfstep_curve_mean(values, foot);
        if (earlier >= first || !(drop > best.sigma / sqrt(stretch_length(foot))))
            break;
        found.base = foot;
        found.size += drop;
        first = earlier;
    }
    found.risen = (stretch){first, values->count};
    found.peak = peak_from(values, first);
    return found;
}

/* A blow-up often settles at a level that is only a little too high. */
static bool has_leapt(const curve *values, rise found, trial best)
{
    const reading *start = values->readings, *peak = &values->readings[found.peak];
    const double base = halfstep_curve_mean(values, best.base);
    const double length = stretch_length(found.risen);
    const bool stayed_above_start =
        is_positive_loss(values) && length >= 12.0 && base + best.size > start->height + log(1.4);
    const double from = values->is_loss ? fmax(base, start->height) : base;
    const double least = log(stayed_above_start ? 4.0 : 30.0) + 2.0 * best.sigma;
    for (size_t i = found.peak; i < found.risen.end; i++) {
        if (values->readings[i].height <= base) /* a spike among ordinary readings */
            return false;
    }
    return length >= 3.0 && peak->height - from > least;
}

/* A steep fall bends so much that it passes for noise, and would excuse the climb after it. */
static bool has_climbed(const curve *values, rise found)
{
    const double base = halfstep_curve_mean(values, found.base);
    if (!is_positive_loss(values) || halfstep_curve_value(values, base) < 0.5)
        return false;
    for (size_t i = found.risen.first; i < found.risen.end; i++) {
        const double least = i + 1 < found.risen.end ? 2.0 : 4.0;
        if (values->readings[i].height < base + log(least))
            return false;
    }
    return stretch_length(found.risen) >= 3.0;
}

/* Every length near either end of the curve, and fewer in between. */
static size_t next_length(size_t length, size_t count)
{
    return length + 1 + (length < count - length ? length : count - length) / 12;
}

static rise rise_of_readings(const curve *values)
{
    trial best = {.margin = 0.0};
    for (size_t length = 1; length < values->count; length = next_length(length, values->count)) {
        const stretch last = {values->count - length, values->count};
        const double outlived = largest_outlived(values, length, last.first);
        /* Few readings follow a falling loss closely, and many have less noise. */
        for (size_t wanted = 1; wanted < 3 * last.first; wanted *= 3) {
            const size_t width = wanted < last.first ? wanted : last.first;
            const double stretches = (double)last.first / (double)width;
            const stretch recent = {last.first - width, last.first};
            /* A base that is narrow beside the rise may be a lucky dip. */
            const double dips = fmax((double)length, 3.0) / (double)width;
            const double choices = fmax(fmin(stretches, dips), 1.0);
            keep_best(&best,
                      halfstep_compare(values, (comparison){recent, last, choices, outlived}));
            /* Norms and signed losses may drift far in a healthy run. */
            if (width >= 3 && is_positive_loss(values)) {
                const stretch lowest = lowest_before(values, width, last.first);
                keep_best(&best, halfstep_compare(values,
                                                  (comparison){lowest, last, stretches, outlived}));
            }
        }
    }
    if (best.certainty == RISE_NONE)
        return (rise){.certainty = RISE_NONE};
    rise found = followed_down(values, best);
    if (has_leapt(values, found, best) || has_climbed(values, found))
        found.certainty = RISE_PROVED;
    /* A critic's loss may drift up to zero and beyond as its run converges. */
    if (values->is_signed && found.certainty == RISE_LIKELY && stretch_length(found.risen) > 12.0)
        found.certainty = RISE_NONE;
    return found;
}

/* Of a curve cut into BLOCKS even parts. */
static stretch readings_in(const curve *values, stretch blocks)
{
    return (stretch){values->count * blocks.first / BLOCKS, values->count * blocks.end / BLOCKS};
}

static double gap(const curve *values, stretch low, stretch high)
{
    return halfstep_curve_mean(values, high) - halfstep_curve_mean(values, low);
}

/* Spikes that keep coming hardly move a mean of logarithms, but lift the means that a log of
 * epochs would show. A rise of the level alone is left to the readings, which show its noise. */
static rise rise_of_means(const curve *values)
{
    reading blocks[BLOCKS + 1] = {0};
    curve means = {.readings = blocks, .count = BLOCKS, .is_loss = true};
    for (size_t block = 0; block < BLOCKS; block++) {
        const stretch part = readings_in(values, (stretch){block, block + 1});
        blocks[block].at.step = values->readings[part.end - 1].at.step;
        for (size_t i = part.first; i < part.end; i++) {
            blocks[block].at.value += values->readings[i].at.value / stretch_length(part);
            blocks[block].steps += values->readings[i].steps;
        }
    }
    halfstep_curve_measure(&means);
    const rise found = rise_of_readings(&means);
    if (stretch_length(found.risen) < 4.0) /* one or two spikes, which the readings judge */
        return (rise){.certainty = RISE_NONE};
    const stretch base = readings_in(values, found.base), risen = readings_in(values, found.risen);
    const double of_spikes = gap(&means, found.base, found.risen) - gap(values, base, risen);
    return (rise){.certainty = of_spikes > log(1.5) ? found.certainty : RISE_NONE,
                  .base = base,
                  .risen = risen,
                  .peak = peak_from(values, risen.first),
                  .size = found.size};
}

rise halfstep_find_rise(const curve *values)
{
    const rise found = rise_of_readings(values);
    if (found.certainty == RISE_PROVED || !is_positive_loss(values) ||
        values->count < (size_t)BLOCKS * SHORTEST_BLOCK)
        return found;
    const rise of_means = rise_of_means(values);
    return of_means.certainty > found.certainty ? of_means : found;
}
