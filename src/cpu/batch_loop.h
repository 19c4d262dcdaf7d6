/* The update's fast loop, for constant formats: batches of vectors that share one range check. */
#ifndef HALFSTEP_CPU_BATCH_LOOP_H
#define HALFSTEP_CPU_BATCH_LOOP_H

#include "cpu/int8_block.h"
#include "cpu/prefetch.h"

/* Results that wait for their range check, and the largest magnitudes among them. */
typedef struct batch {
    lanes weights[BLOCK_VECTORS], moments[HALFSTEP_MAX_MOMENTS][BLOCK_VECTORS];
    words largest_weight, largest_moments[HALFSTEP_MAX_MOMENTS];
} batch;

/* Four hide the latency of a root and a division. int8 needs a block to find its scale. */
KERNEL size_t batch_vectors(halfstep_moments format)
{
    return format == HALFSTEP_MOMENTS_INT8 ? BLOCK_VECTORS : 4;
}

/* This includes staged buffers, which are cached already: a test would cost more. */
KERNEL void prefetch_batch(const planned_tensor *view, variant v, size_t size)
{
    prefetch(view->grad, UPDATE_AHEAD, size * type_width(v.grads));
    prefetch(view->weight, UPDATE_AHEAD, size * type_width(weight_type_of(v.weights)));
    prefetch(view->master, UPDATE_AHEAD, size * master_width(v.weights));
    FOR_EACH_MOMENT (k, v.moment_count)
        prefetch(view->moments[k], UPDATE_AHEAD, size * moment_width(v.moments));
}

/* Unsigned, so that a second moment with its sign set counts as out of range. */
KERNEL void track_largest(words *largest, words magnitude, size_t i)
{
    *largest = i == 0 ? magnitude : words_max_unsigned(*largest, magnitude);
}

KERNEL void step_batch(batch *b, const planned_tensor *view, variant v, const coefficients *c)
{
    FOR_EACH_VECTOR (i, batch_vectors(v.moments)) {
        element e = load_element(view, v, nth_vector(i));
        e.tentative = true;
        e = stepped(v.rule, c, e, c->multiplier * load_floats(view->grad, v.grads, nth_vector(i)));
        b->weights[i] = e.weight;
        track_largest(&b->largest_weight, lanes_magnitude(e.weight), i);
        FOR_EACH_MOMENT (k, v.moment_count) {
            b->moments[k][i] = moment_of(e, k);
            track_largest(&b->largest_moments[k], moment_magnitude(k, moment_of(e, k)), i);
        }
    }
}

/* Adding `weight_room` to a weight lets one comparison serve for it and for the moments. */
KERNEL bool is_within(uint32_t limit, uint32_t weight_room, const batch *b, variant v)
{
    words largest = b->largest_weight + weight_room;
    FOR_EACH_MOMENT (k, v.moment_count)
        largest = words_max_unsigned(largest, b->largest_moments[k]);
    return !words_any_above(largest, limit);
}

KERNEL void store_batch(const batch *b, const planned_tensor *view, variant v,
                        halfstep_moments stored, noise *n, const noise_source *source, uint64_t at)
{
    const int int8_moments = v.moments == HALFSTEP_MOMENTS_INT8 ? v.moment_count : 0;
    FOR_EACH_VECTOR (i, batch_vectors(v.moments)) {
        const span s = nth_vector(i);
        store_weight(view->weight, view->master, v.weights, s, b->weights[i],
                     weight_noise(n, source));
        FOR_EACH_MOMENT (k, v.moment_count - int8_moments)
            store_moment(view->moments[k], v.moments, s, flush_moment(stored, k, b->moments[k][i]),
                         n->moments[k]);
        advance_noise(n, source);
    }
    FOR_EACH_MOMENT (k, int8_moments)
        store_int8_block(view->moments[k], view->moment_scales[k], k, b->moments[k],
                         b->largest_moments[k], ramp_from(source->moments[k], at));
}

/* `tensor` has the formats `v`, and may be the stage of one with the formats `stored`. This stops
 * before a batch with a result that those may not hold, and returns how far it came. */
KERNEL uint64_t update_batches(const planned_tensor *tensor, variant v, bool coupled,
                               const variant *stored, const coefficients *prepared, uint64_t at,
                               uint64_t end)
{
    /* Copies, since the compiler must assume that a store changes what it reaches by pointer. */
    const planned_tensor t = *tensor;
    const halfstep_moments stored_moments = stored->moments;
    coefficients c = *prepared;
    c.coupled = coupled;
    const uint32_t limit = moment_limit(stored_moments);
    const uint32_t weight_limit = type_limit(weight_type_of(stored->weights));
    const uint32_t weight_room = weight_limit < limit ? limit - weight_limit : 0;
    const size_t size = batch_vectors(v.moments) * LANE_COUNT;
    noise n = noise_at(&c.noise, at);
    for (; at + size <= end; at += size) {
        const planned_tensor view = view_from(&t, v, at);
        prefetch_batch(&view, v, size);
        batch b;
        step_batch(&b, &view, v, &c);
        if (RARELY(!is_within(limit, weight_room, &b, v)))
            break;
        store_batch(&b, &view, v, stored_moments, &n, &c.noise, at);
    }
    return at;
}

#endif
