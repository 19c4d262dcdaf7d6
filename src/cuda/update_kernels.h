/* The update. One loop serves every variant and alignment; the common formats get a copy of it in
 * which they are constants. */
#ifndef HALFSTEP_CUDA_UPDATE_KERNELS_H
#define HALFSTEP_CUDA_UPDATE_KERNELS_H

#include "cuda/block.h"
#include "kernel/update.h"

#define SLICE_SIZE (CHUNK_SIZE / SLICES_PER_CHUNK)
#define WARP_ELEMENTS (WARP_THREADS * LANE_COUNT)
#define INT8_BLOCK_THREADS (HALFSTEP_INT8_BLOCK / LANE_COUNT)
static_assert(sizeof(coefficients) <= sizeof(coefficient_room), "widen coefficient_room");

KERNEL size_t thread_in_grid(void)
{
    return (size_t)blockIdx.x * UPDATE_THREADS + threadIdx.x;
}

/* A launch of its own keeps double arithmetic, which many GPUs do slowly, out of every block. */
ENTRY_POINT void __launch_bounds__(UPDATE_THREADS) halfstep_prepare_tensors(kernel_arguments a)
{
    const size_t i = thread_in_grid();
    if (i >= a.r.work.tensor_count)
        return;
    const planned_tensor *t = &a.r.work.tensors[i];
    if (a.r.tensor_reports)
        a.r.tensor_reports[i].saturated = 0;
    if (!t->grad || a.r.report->outcome != HALFSTEP_APPLIED)
        return;
    coefficients c;
    memset(&c, 0, sizeof c);
    prepare_update(&a.r.work.groups[t->group], t, a.r.report->multiplier, a.r.work.seed, &c);
    /* As whole words: the update copies padding too, which compute-sanitizer wants written. */
    coefficient_room room = {{0}};
    memcpy(&room, &c, sizeof c);
    a.coefficients[i] = room;
}

/* The whole warp calls this. A thread past the tensor's end has an empty span. */
KERNEL void update_vector(const planned_tensor *t, variant v, const coefficients *c, span s,
                          uint32_t *saturated)
{
    element e = {0, 0, 0, 0, false, false};
    const noise n = noise_at(&c->noise, s.at);
    if (s.count > 0) {
        e = stepped_in_range(v, c, load_element(t, v, s), load_floats(t->grad, v.grads, s), s,
                             saturated);
        store_element(t, v, c, s, e, &n);
    }
    if (v.moments != HALFSTEP_MOMENTS_INT8)
        return;
    __syncwarp(); /* A block's threads read its old scale before one of them replaces it. */
#pragma unroll
    for (int k = 0; k < HALFSTEP_MAX_MOMENTS; k++) {
        if (k < v.moment_count) {
            const lanes x = without_padding(moment_of(e, k), s);
            const uint32_t top =
                largest_among(words_largest(lanes_magnitude(x)), INT8_BLOCK_THREADS);
            if (s.count > 0)
                store_int8(t, s, k, x, top, n.moments[k]);
        }
    }
}

/* `begin` is a multiple of WARP_ELEMENTS, and unless `ragged` so is `end`, and every buffer is
 * aligned. */
KERNEL uint32_t update_range(const planned_tensor *t, variant v, const coefficients *c,
                             uint64_t begin, uint64_t end, bool ragged)
{
    uint32_t saturated = 0;
#pragma unroll 1
    for (uint64_t row = begin / WARP_ELEMENTS + threadIdx.x / WARP_THREADS;
         row * WARP_ELEMENTS < end; row += UPDATE_THREADS / WARP_THREADS) {
        const uint64_t at = row * WARP_ELEMENTS + threadIdx.x % WARP_THREADS * LANE_COUNT;
        update_vector(t, v, c, ragged ? span_before(at, at < end ? end : at) : aligned_span(at),
                      &saturated);
    }
    return saturated;
}

/* Weights, gradients, moments, and the fewest moments. More than two take the general loop. */
#define FOR_EACH_GPU_FORMAT(X)                                                                     \
    X(WEIGHT_FP32, HALFSTEP_FP32, HALFSTEP_MOMENTS_FP32, 0)                                        \
    X(WEIGHT_FP16_MASTER, HALFSTEP_FP16, HALFSTEP_MOMENTS_FP32, 0)                                 \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_FP32, 0)                                  \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_BF16, 2)                                  \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_INT8, 2)

/* Updates the whole rows from *begin on, and moves *begin past them, if there is a loop for it. */
KERNEL uint32_t update_common(const planned_tensor *t, const coefficients *c, uint64_t *begin,
                              uint64_t end)
{
    const variant v = t->kind;
    const uint64_t first = *begin, last = end - end % WARP_ELEMENTS;
    if (v.moment_count > 2 || !is_aligned(t->weight) || !is_aligned(t->grad) ||
        !is_aligned(t->master) || !is_aligned(t->moments[0]) || !is_aligned(t->moments[1]))
        return 0;
#define IF_COMMON(weights_, grads_, moments_, fewest)                                              \
    if (v.weights == (weights_) && v.grads == (grads_) && v.moments == (moments_) &&               \
        v.moment_count >= (fewest)) {                                                              \
        const int count = (fewest) == 2 ? 2 : min(v.moment_count, 2);                              \
        const variant constant = {v.rule, weights_, grads_, moments_, count};                      \
        *begin = last;                                                                             \
        return update_range(t, constant, c, first, last, false);                                   \
    }
    FOR_EACH_GPU_FORMAT(IF_COMMON)
#undef IF_COMMON
    return 0;
}

KERNEL void count_saturated(const request *r, size_t tensor, uint32_t count)
{
    atomicAdd((unsigned long long *)&r->report->saturated, count);
    if (r->tensor_reports)
        atomicAdd((unsigned long long *)&r->tensor_reports[tensor].saturated, count);
}

ENTRY_POINT void __launch_bounds__(UPDATE_THREADS, 3) halfstep_update_slices(kernel_arguments a)
{
    /* Shared memory holds what is the same for the whole block, to leave registers for loads. */
    __shared__ planned_tensor t;
    __shared__ coefficients c;
    const plan *work = &a.r.work;
    if (a.r.report->outcome != HALFSTEP_APPLIED)
        return;
    /* Counted here, so that the counts move if and only if the weights do. */
    if (thread_in_grid() < work->tensor_count && work->tensors[thread_in_grid()].grad)
        ++*work->tensors[thread_in_grid()].steps;

    const uint64_t chunk = blockIdx.x / SLICES_PER_CHUNK;
    const size_t index = tensor_of_chunk(work->tensors, work->tensor_count, chunk);
    const planned_tensor *found = &work->tensors[index];
    uint64_t begin = (blockIdx.x - found->first_chunk * SLICES_PER_CHUNK) * SLICE_SIZE;
    if (begin >= found->size)
        return;
    if (threadIdx.x == 0) {
        t = *found;
        c = *(const coefficients *)&a.coefficients[index];
    }
    __syncthreads();

    const uint64_t end = t.size - begin < SLICE_SIZE ? t.size : begin + SLICE_SIZE;
    uint32_t saturated = update_common(&t, &c, &begin, end);
    saturated += update_range(&t, t.kind, &c, begin, end, true);
    if (RARELY(saturated != 0))
        count_saturated(&a.r, index, saturated);
}

#endif
