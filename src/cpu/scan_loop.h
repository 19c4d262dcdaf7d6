/* Scans one chunk, in the order of kernel/summation.h. */
#ifndef HALFSTEP_CPU_SCAN_LOOP_H
#define HALFSTEP_CPU_SCAN_LOOP_H

#include "cpu/prefetch.h"
#include "cpu/target.h"
#include "formats/floats.h"
#include "kernel/summation.h"

#define ROW_VECTORS (RUN_COLUMNS / LANE_COUNT)

KERNEL double fold_columns(doubles *columns)
{
    UNROLLED
    for (int half = ROW_VECTORS; half > 0; half /= 2) {
        UNROLLED
        for (int i = 0; i < half; i++)
            columns[i] += columns[i + half];
    }
    double last[LANE_COUNT / 2];
    memcpy(last, &columns[0], sizeof last);
    return fold(last, LANE_COUNT / 2);
}

/* `end` is a multiple of a row past `begin`, unless `ragged`. */
KERNEL double scan_run(const void *grad, halfstep_type type, uint64_t begin, uint64_t end,
                       bool ragged, words *largest)
{
    doubles columns[2 * ROW_VECTORS] = {{0}};
    const size_t width = type_width(type);
    for (uint64_t row = begin; row < end; row += RUN_COLUMNS) {
        prefetch(grad, row * width + SCAN_AHEAD, RUN_COLUMNS * width);
        UNROLLED
        for (size_t i = 0; i < ROW_VECTORS; i++) {
            const uint64_t at = row + i * LANE_COUNT;
            if (ragged && at >= end)
                continue;
            const lanes x = load_floats(grad, type, ragged ? span_before(at, end) : whole_span(at));
            *largest = words_max(*largest, lanes_magnitude(x));
            doubles_add_squares(&columns[2 * i], x);
        }
    }
    return fold_columns(columns);
}

KERNEL chunk_result scan_typed(const void *grad, halfstep_type type, uint64_t begin, uint64_t end)
{
    double runs[RUNS_PER_CHUNK];
    words largest = words_all(0);
    size_t count = 0;
    for (uint64_t at = begin; at < end; at += RUN_SIZE) {
        const uint64_t stop = end - at < RUN_SIZE ? end : at + RUN_SIZE;
        runs[count++] = stop % RUN_COLUMNS == 0 ? scan_run(grad, type, at, stop, false, &largest)
                                                : scan_run(grad, type, at, stop, true, &largest);
    }
    /* Folding only up to the next power of two skips additions of zero, and changes no bit. */
    while (count == 0 || (count & (count - 1)) != 0)
        runs[count++] = 0;
    const chunk_result result = {fold(runs, (int)count), words_largest(largest), 0};
    return result;
}

static chunk_result scan_chunk(const planned_tensor *t, uint64_t begin, uint64_t end)
{
    if (t->kind.grads == HALFSTEP_FP16)
        return scan_typed(t->grad, HALFSTEP_FP16, begin, end);
    if (t->kind.grads == HALFSTEP_BF16)
        return scan_typed(t->grad, HALFSTEP_BF16, begin, end);
    return scan_typed(t->grad, HALFSTEP_FP32, begin, end);
}

#endif
