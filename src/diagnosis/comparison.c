#include "diagnosis/comparison.h"

#include <math.h>

enum { NOISE_READINGS = 32 };

/* What a curve like this usually has. Small losses rest on few samples, and have more. */
static double usual_sigma(const curve *values, double level)
{
    const double of_batch = fmin(fmax(0.28 / pow(fabs(level), 0.7), 0.08), 0.5);
    return !values->is_loss ? 0.25 : values->is_of_means ? 0.4 * of_batch : of_batch;
}

/* The noise about the base. A few readings may hide it, so the usual noise counts as one more. */
static scatter noise_of(const curve *values, const comparison *pair, double level)
{
    stretch near = pair->base;
    if (near.end < NOISE_READINGS)
        near = (stretch){0, pair->last.first < NOISE_READINGS ? pair->last.first : NOISE_READINGS};
    else if (stretch_length(near) < NOISE_READINGS)
        near.first = near.end - NOISE_READINGS;
    const scatter before = halfstep_curve_scatter(values, near);
    const scatter after = halfstep_curve_scatter(values, pair->last);
    const double count = before.count + 1.0, more = fmin(after.count, 8.0);
    const double sigma = (before.sigma * before.count + usual_sigma(values, level)) / count;
    /* The swings of a blow-up are not the noise that it is measured against. */
    const double later = fmin(after.sigma, 2.5 * sigma);
    return (scatter){(sigma * count + later * more) / (count + more), count + more};
}

/* The level of a stretch, or the most that it may be in a part that is plainly lower. */
static double capped(const curve *values, double level, stretch part, double sigma)
{
    const double mean = halfstep_curve_mean(values, part);
    const double error = sigma / sqrt(stretch_length(part));
    return mean + 3.0 * error < level ? mean + 2.0 * error : level;
}

/* The mean height of the last stretch, or less if the curve came back in a part of it. */
static double lasting_height(const curve *values, stretch last, double sigma)
{
    const size_t length = last.end - last.first, quarter = (length + 3) / 4;
    double height = halfstep_curve_mean(values, last);
    for (size_t tail = 1; tail < length; tail *= 2)
        height = capped(values, height, (stretch){last.end - tail, last.end}, sigma);
    for (size_t first = last.first; first + quarter < last.end; first += quarter)
        height = capped(values, height, (stretch){first, first + quarter}, sigma);
    return height;
}

/* The ratios that a curve must rise by, however smooth it is. */
typedef struct ratios {
    double likely, proved;
} ratios;

static ratios least_ratios(const curve *values, double from, double to)
{
    if (!values->is_loss)
        return (ratios){3.0, 5.0};
    if (values->is_signed)
        return (ratios){1.5, 20.0};
    if (sqrt(from * to) >= 0.5)
        return (ratios){1.2, 1.45};
    return (ratios){1.3, 1.8}; /* a small loss wanders further than its noise shows */
}

static double steps_in(const curve *values, stretch part, double enough)
{
    double steps = 0.0;
    for (size_t i = part.first; i < part.end && steps < enough; i++)
        steps += values->readings[i].steps;
    return steps;
}

/* A short curve hardly shows its noise. But whatever that is, chance seldom puts each of the last
 * readings above all those before them. */
static bool stands_apart(const curve *values, stretch last)
{
    if (values->count > NOISE_READINGS || 2 * last.first < values->count)
        return false;
    double orders = 1.0; /* of which chance gives only one */
    for (size_t i = 0; i < last.first; i++)
        orders *= (double)(last.end - i) / (double)(i + 1);
    for (size_t i = last.first; i < last.end; i++) {
        if (values->readings[i].height <= values->readings[last.first].highest)
            return false;
    }
    return orders >= 100.0;
}

/* How far a curve must rise for each certainty. */
typedef struct bounds {
    double likely, proved;
} bounds;

static bounds bounds_of(const curve *values, comparison pair, scatter noise, double low,
                        double high)
{
    const double width = stretch_length(pair.base), length = stretch_length(pair.last);
    const double from = halfstep_curve_value(values, low);
    const ratios least = least_ratios(values, from, halfstep_curve_value(values, high));
    /* The noise of a signed loss is mostly drift, which no mean evens out. */
    const double share = 1.0 / width + 1.0 / length + (values->is_signed ? 1.0 : 0.0);
    const double error = noise.sigma * sqrt(share);
    const double luck = noise.sigma * sqrt(2.0 * log(pair.choices) / width);

    double likely =
        log(least.likely) + 0.05 / length + luck + 3.0 * hypot(error, 0.17 * noise.sigma);
    if (pair.base.first == 0 && stands_apart(values, pair.last))
        likely = fmin(likely, log(1.25 * least.likely));
    /* A run is excused what it has outlived before, but not an earlier blow-up. */
    likely = fmax(likely, fmin(1.2 * pair.outlived, likely + log(3.0)));

    /* Noise that a few readings may hide is no evidence of health, but it can spoil a proof. So can
     * batches that come in runs of one kind, and long tails. */
    const double hidden = 1.0 + 2.0 / (noise.count + 1.0), wander = fmin(noise.sigma, 0.25);
    const double tail = log(length == 1.0 ? 15.0 : length == 2.0 ? 1.5 : 1.0);
    double proved = log(least.proved) + tail + wander + 1.5 * luck + 3.5 * hidden * error;
    proved = fmax(proved, fmin(1.5 * pair.outlived, proved + log(10.0)));
    /* No noise lifts a loss far above all that came before, unless that is a few small values. */
    const double above_all =
        values->readings[pair.last.first].highest - low + log(10.0) + 0.4 * tail;
    if (is_positive_loss(values) && (pair.last.first > 2 || from >= 0.5))
        proved = fmin(proved, above_all);
    /* One bad batch is a spike. A reading of many steps tells of more. */
    if (steps_in(values, pair.last, 3.0) < 3.0)
        proved += log(length > 1.0 ? 3.0 : 1000.0);
    return (bounds){likely, fmax(proved, likely)};
}

trial halfstep_compare(const curve *values, comparison pair)
{
    const double low = halfstep_curve_mean(values, pair.base);
    const scatter noise = noise_of(values, &pair, halfstep_curve_value(values, low));
    const double high = lasting_height(values, pair.last, noise.sigma), size = high - low;
    const bounds least = bounds_of(values, pair, noise, low, high);
    const certainty sure = size > least.proved   ? RISE_PROVED
                           : size > least.likely ? RISE_LIKELY
                                                 : RISE_NONE;
    const double margin = size - (sure == RISE_PROVED ? least.proved : least.likely);
    return (trial){sure, pair.base, size, margin, noise.sigma};
}
