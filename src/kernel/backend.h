/* What the step hands to a back end, once everything has been checked. */
#ifndef HALFSTEP_KERNEL_BACKEND_H
#define HALFSTEP_KERNEL_BACKEND_H

#include "formats/formats.h"
#include "rules/settings.h"

/* Tensors are cut into chunks: the unit of a thread's work, and of the norm's partial sums. */
#define CHUNK_SIZE 32768

/* What selects a loop. */
typedef struct variant {
    rule_id rule;
    weight_format weights;
    halfstep_type grads;
    halfstep_moments moments;
    int moment_count;
} variant;

typedef struct planned_group {
    rule_settings settings;
    const float *device_lr;
} planned_group;

/* One for each of the job's tensors, in order. One that is left alone has no grad and size 0. */
typedef struct planned_tensor {
    void *weight;
    const void *grad;
    void *master;
    void *moments[HALFSTEP_MAX_MOMENTS];
    float *moment_scales[HALFSTEP_MAX_MOMENTS];
    int64_t *steps;
    uint64_t size;
    uint64_t first_chunk;
    uint64_t noise_id, first_index;
    variant kind;
    uint32_t group;
    bool in_norm;
} planned_tensor;

/* The arrays are in host memory, and valid only during the call. */
typedef struct plan {
    const planned_group *groups;
    const planned_tensor *tensors;
    size_t group_count, tensor_count;
    uint64_t chunk_count, element_count;
    uint64_t seed;
} plan;

/* The job's fields that the decision reads; see halfstep_job. */
typedef struct controls {
    double max_grad_norm, clip_eps, grad_factor;
    int64_t max_consecutive_skips;
    bool scanned, hold_scaler;
    halfstep_progress *progress;
    halfstep_scaler *scaler;
    const float *loss_scale, *device_grad_factor, *found_overflow;
} controls;

/* A request runs the phases that it names, in this order. */
enum { PHASE_SCAN = 1, PHASE_DECIDE = 2, PHASE_UPDATE = 4, PHASE_ADVANCE_SCALER = 8 };

typedef struct request {
    unsigned phases; /* none: only reserve what this plan needs */
    plan work;
    controls control;
    halfstep_totals *totals; /* NULL: the back end keeps them between its scan and decision */
    halfstep_report *report;
    halfstep_tensor_report *tensor_reports; /* may be NULL */
    void *stream;
} request;

/* `run` gets what it needs before its first write. `message` has HALFSTEP_MESSAGE_SIZE bytes. */
typedef struct backend backend;
struct backend {
    const char *name;
    halfstep_status (*run)(backend *self, const request *r, char *message);
    void (*destroy)(backend *self);
};

KERNEL uint64_t chunks_in(uint64_t size)
{
    return (size + CHUNK_SIZE - 1) / CHUNK_SIZE;
}

/* The last tensor that starts at or before the chunk, which passes over empty ones. */
KERNEL size_t tensor_of_chunk(const planned_tensor *tensors, size_t count, uint64_t chunk)
{
    size_t first = 0;
    while (count > 1) {
        const size_t half = count / 2;
        if (tensors[first + half].first_chunk <= chunk)
            first += half;
        count -= half;
    }
    return first;
}

#endif
