/* Tensors to step: a separate allocation for each buffer, as callers have them. */
#ifndef BENCH_MODEL_H
#define BENCH_MODEL_H

#include <stdbool.h>

#include "halfstep.h"

typedef struct format {
    const char *name;
    halfstep_type weights, grads;
    halfstep_master master;
    halfstep_moments moments;
} format;

/* Every buffer has room for floats, so one model serves all formats. */
typedef struct model {
    halfstep_tensor *tensors;
    size_t count;
    uint64_t parameters;
    void **masters; /* kept apart, since an fp32 tensor must not have one */
} model;

/* These end the program if memory runs out. */
model model_of_equal_tensors(size_t count, uint64_t size);
model model_of_gpt2(void);
void model_free(model *m);

/* Gives the tensors this format, random weights and gradients, and fresh state. */
void model_reset(const model *m, halfstep_context *context, const format *f, int moment_count);

/* What a step must read and write for each parameter. */
double bytes_per_parameter(const format *f, int moment_count, bool scanned);

#endif
