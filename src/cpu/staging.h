/* Widens a strip of a buffer to floats before the rule runs, and narrows it afterwards.
 *
 * Each pass is a short loop for one format of one buffer, so formats and rules add up in code and
 * do not multiply. A strip is a whole number of int8 blocks. */
#ifndef HALFSTEP_CPU_STAGING_H
#define HALFSTEP_CPU_STAGING_H

#include "cpu/int8_block.h"
#include "cpu/prefetch.h"

#define STRIP_SIZE ((size_t)4 * HALFSTEP_INT8_BLOCK)
#define STRIP_VECTORS (STRIP_SIZE / LANE_COUNT)

typedef struct stage {
    lanes weights[STRIP_VECTORS], grads[STRIP_VECTORS];
    lanes moments[HALFSTEP_MAX_MOMENTS][STRIP_VECTORS];
} stage;

KERNEL void widen_floats(lanes *to, const void *array, halfstep_type type, uint64_t begin)
{
    const void *block = element_at(array, 2, begin);
    prefetch(block, UPDATE_AHEAD, (size_t)2 * HALFSTEP_INT8_BLOCK);
    FOR_EACH_VECTOR (i, BLOCK_VECTORS)
        to[i] = load_floats(block, type, nth_vector(i));
}

KERNEL void widen_weights(lanes *to, const planned_tensor *t, weight_format format, uint64_t begin)
{
    const void *weights = element_at(t->weight, 2, begin);
    const void *masters = element_at(t->master, master_width(format), begin);
    prefetch(weights, UPDATE_AHEAD, (size_t)2 * HALFSTEP_INT8_BLOCK);
    prefetch(masters, UPDATE_AHEAD, master_width(format) * HALFSTEP_INT8_BLOCK);
    FOR_EACH_VECTOR (i, BLOCK_VECTORS)
        to[i] = load_weight(weights, masters, format, nth_vector(i));
}

KERNEL void narrow_weights(const lanes *from, const planned_tensor *t, weight_format format,
                           noise_source source, uint64_t begin)
{
    void *weights = element_at(t->weight, 2, begin);
    void *masters = element_at(t->master, master_width(format), begin);
    noise n = noise_at(&source, begin);
    FOR_EACH_VECTOR (i, BLOCK_VECTORS) {
        store_weight(weights, masters, format, nth_vector(i), from[i], weight_noise(&n, &source));
        advance_noise(&n, &source);
    }
}

KERNEL void widen_moment(lanes *to, const planned_tensor *t, int index, uint64_t begin)
{
    if (t->kind.moments == HALFSTEP_MOMENTS_BF16) {
        widen_floats(to, t->moments[index], HALFSTEP_BF16, begin);
        return;
    }
    const void *codes = element_at(t->moments[index], 1, begin);
    const float scale = t->moment_scales[index][begin / HALFSTEP_INT8_BLOCK];
    prefetch(codes, UPDATE_AHEAD, HALFSTEP_INT8_BLOCK);
    FOR_EACH_VECTOR (i, BLOCK_VECTORS)
        to[i] = load_int8_moment(codes, &scale, index, nth_vector(i));
}

KERNEL void narrow_moment(const lanes *from, const planned_tensor *t, int index, ramp dither_ramp,
                          uint64_t begin)
{
    if (t->kind.moments == HALFSTEP_MOMENTS_BF16) {
        void *block = element_at(t->moments[index], 2, begin);
        words dither = ramp_at(dither_ramp, begin);
        FOR_EACH_VECTOR (i, BLOCK_VECTORS) {
            store_moment(block, HALFSTEP_MOMENTS_BF16, nth_vector(i), from[i], dither);
            dither += LANE_COUNT * dither_ramp.slope;
        }
        return;
    }
    words largest = words_all(0);
    FOR_EACH_VECTOR (i, BLOCK_VECTORS)
        largest = words_max(largest, moment_magnitude(index, from[i]));
    store_int8_block(element_at(t->moments[index], 1, begin),
                     &t->moment_scales[index][begin / HALFSTEP_INT8_BLOCK], index, from, largest,
                     ramp_from(dither_ramp, begin));
}

#define FOR_EACH_16_BIT_WEIGHT(X)                                                                  \
    X(WEIGHT_BF16_SPLIT)                                                                           \
    X(WEIGHT_FP16_MASTER) X(WEIGHT_BF16_MASTER) X(WEIGHT_BF16_STOCHASTIC) X(WEIGHT_FP16_STOCHASTIC)

/* The block at `begin` goes to `slot` of the stage, for each buffer whose format `seen` lacks. */
KERNEL void widen_block(stage *to, size_t slot, const planned_tensor *t, variant seen,
                        uint64_t begin)
{
    const variant v = t->kind;
    if (v.grads != seen.grads && v.grads == HALFSTEP_BF16)
        widen_floats(to->grads + slot, t->grad, HALFSTEP_BF16, begin);
    else if (v.grads != seen.grads)
        widen_floats(to->grads + slot, t->grad, HALFSTEP_FP16, begin);
#define WIDEN(format)                                                                              \
    if (v.weights == (format) && seen.weights != (format))                                         \
        widen_weights(to->weights + slot, t, format, begin);
    FOR_EACH_16_BIT_WEIGHT(WIDEN)
#undef WIDEN
    FOR_EACH_MOMENT (k, HALFSTEP_MAX_MOMENTS)
        if (v.moments != seen.moments && k < v.moment_count)
            widen_moment(to->moments[k] + slot, t, k, begin);
}

KERNEL void narrow_block(const stage *from, size_t slot, const planned_tensor *t, variant seen,
                         const noise_source *source, uint64_t begin)
{
    const variant v = t->kind;
    FOR_EACH_MOMENT (k, HALFSTEP_MAX_MOMENTS)
        if (v.moments != seen.moments && k < v.moment_count)
            narrow_moment(from->moments[k] + slot, t, k, source->moments[k], begin);
#define NARROW(format)                                                                             \
    if (v.weights == (format) && seen.weights != (format))                                         \
        narrow_weights(from->weights + slot, t, format, *source, begin);
    FOR_EACH_16_BIT_WEIGHT(NARROW)
#undef NARROW
}

/* Points `view`, whose kind is set, at the strip from `begin`: in place, or on the stage. */
KERNEL void point_at(planned_tensor *view, const planned_tensor *t, stage *staged, uint64_t begin)
{
    const variant v = view->kind;
    view->grad =
        v.grads == t->kind.grads ? element_at(t->grad, type_width(v.grads), begin) : staged->grads;
    view->weight = v.weights == t->kind.weights
                       ? element_at(t->weight, type_width(weight_type_of(v.weights)), begin)
                       : staged->weights;
    view->master = element_at(t->master, master_width(v.weights), begin);
    for (int k = 0; k < v.moment_count; k++)
        view->moments[k] = v.moments == t->kind.moments
                               ? element_at(t->moments[k], sizeof(float), begin)
                               : staged->moments[k];
}

#endif
