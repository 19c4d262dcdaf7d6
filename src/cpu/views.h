/* How the CPU's loops address a tensor: from a given element on, in whole vectors. */
#ifndef HALFSTEP_CPU_VIEWS_H
#define HALFSTEP_CPU_VIEWS_H

#include "kernel/update.h"

#define BLOCK_VECTORS (HALFSTEP_INT8_BLOCK / LANE_COUNT)

#define FOR_EACH_VECTOR(i, count) UNROLLED for (size_t i = 0; (i) < (count); (i)++)
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `k` is a name */
#define FOR_EACH_MOMENT(k, count) UNROLLED for (int k = 0; (k) < (count); (k)++)

KERNEL span nth_vector(size_t i)
{
    return whole_span(i * LANE_COUNT);
}

KERNEL void *element_at(const void *array, size_t width, uint64_t index)
{
    return width == 0 ? NULL : (char *)array + index * width;
}

/* The buffers of `t`, whose formats are `v`, from element `at` on. For int8, that starts a block.
 */
KERNEL planned_tensor view_from(const planned_tensor *t, variant v, uint64_t at)
{
    planned_tensor view = {.kind = v};
    view.grad = element_at(t->grad, type_width(v.grads), at);
    view.weight = element_at(t->weight, type_width(weight_type_of(v.weights)), at);
    view.master = element_at(t->master, master_width(v.weights), at);
    FOR_EACH_MOMENT (k, HALFSTEP_MAX_MOMENTS) {
        if (k < v.moment_count)
            view.moments[k] = element_at(t->moments[k], moment_width(v.moments), at);
        if (k < v.moment_count && v.moments == HALFSTEP_MOMENTS_INT8)
            view.moment_scales[k] = t->moment_scales[k] + at / HALFSTEP_INT8_BLOCK;
    }
    return view;
}

#endif
