#include "run.h"

#include "model.h"
#include "naive_adam.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const double peak_lr = 2e-3;
enum { MAX_FINAL_BATCHES = 128 };

/* Room for a value of 16 or 32 bits for each weight. */
typedef union buffer {
    uint16_t narrow[WEIGHT_COUNT];
    float wide[WEIGHT_COUNT];
} buffer;

typedef struct run {
    halfstep_context *context;
    const recipe *how;
    const text *corpus;
    model net;

    buffer weights, grads, masters, means, variances;
    int64_t tensor_steps[TENSOR_COUNT];
    halfstep_tensor tensors[TENSOR_COUNT];
    halfstep_group group;
    halfstep_scaler scaler;
    halfstep_progress progress;
    halfstep_job job;

    double step_seconds[]; /* one for each step */
} run;

static void *element(buffer *values, size_t index, bool narrow)
{
    return narrow ? (void *)&values->narrow[index] : (void *)&values->wide[index];
}

static void describe_job(run *r)
{
    const recipe *how = r->how;
    const bool narrow = how->type != HALFSTEP_FP32, split = how->master == HALFSTEP_MASTER_SPLIT;
    for (size_t i = 0; i < TENSOR_COUNT; i++) {
        const size_t start = model_tensors[i].start;
        r->tensors[i] = (halfstep_tensor){
            .name = model_tensors[i].name,
            .size = model_tensors[i].end - start,
            .weight_type = how->type,
            .grad_type = how->type,
            .master_format = how->master,
            .weight = element(&r->weights, start, narrow),
            .grad = element(&r->grads, start, narrow),
            .master = narrow ? element(&r->masters, start, split) : NULL,
            .moments = {element(&r->means, start, how->naive),
                        element(&r->variances, start, how->naive)},
            .steps = &r->tensor_steps[i],
        };
    }
    r->group = halfstep_group_of("adamw", r->tensors, TENSOR_COUNT);

    /* The run is short, so the scale starts high, finds its level, and soon probes upward again. */
    r->scaler = halfstep_dynamic_scaler(0x1p24F);
    r->scaler.growth_interval = 200;

    r->job = halfstep_job_of(&r->group, 1, &r->progress);
    r->job.scaler = how->scales_loss ? &r->scaler : NULL;
}

static halfstep_status store_first_weights(run *r)
{
    halfstep_status status = HALFSTEP_OK;
    model_init(&r->net);
    for (size_t i = 0; i < TENSOR_COUNT && status == HALFSTEP_OK; i++)
        status = halfstep_write(r->context, &r->tensors[i], HALFSTEP_WEIGHT,
                                r->net.weights + model_tensors[i].start);
    return status;
}

/* The model sees the weights as they are stored, never their masters. */
static halfstep_status load_weights(run *r)
{
    return halfstep_cast(r->context, r->net.weights, HALFSTEP_FP32, &r->weights, r->how->type,
                         WEIGHT_COUNT);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Learns from the batch that the model last saw. After an overflow it tries that batch again at the
 * lower scale, so that every run makes the same updates. HALFSTEP_COLLAPSED bounds the tries. */
static halfstep_status learn(run *r, double *seconds)
{
    halfstep_report report = {.outcome = HALFSTEP_APPLIED};
    halfstep_status status = HALFSTEP_OK;
    do {
        model_backward(&r->net, (float)halfstep_loss_factor(r->job.scaler, BATCH));
        status = halfstep_cast(r->context, &r->grads, r->how->type, r->net.grads, HALFSTEP_FP32,
                               WEIGHT_COUNT);
        if (status != HALFSTEP_OK)
            return status;
        const double start = now();
        status = r->how->naive ? naive_adam_step(r->context, &r->group)
                               : halfstep_step(r->context, &r->job, &report);
        *seconds = now() - start;
    } while (status == HALFSTEP_OK && report.outcome != HALFSTEP_APPLIED);
    return status == HALFSTEP_OK ? load_weights(r) : status;
}

static halfstep_status train(run *r, int steps)
{
    halfstep_status status = store_first_weights(r);
    if (status == HALFSTEP_OK)
        status = load_weights(r);
    for (int column = 1; column <= PROGRESS_COLUMNS && status == HALFSTEP_OK; column++) {
        const int first = progress_step(column - 1, steps);
        const int end = progress_step(column, steps);
        double loss = 0;
        for (int step = first; step < end && status == HALFSTEP_OK; step++) {
            r->group.lr = peak_lr * (steps - step) / steps;
            loss += model_forward(&r->net, r->corpus, (uint64_t)step);
            status = learn(r, &r->step_seconds[step]);
        }
        loss = fabs(loss) / (end - first); /* fabs, or a NaN may print as -nan */
        printf(" %7.*f", loss < 999 ? 3 : 0, loss);
        fflush(stdout);
    }
    return status;
}

static double final_loss(run *r, int steps)
{
    const int batches = steps < MAX_FINAL_BATCHES ? steps : MAX_FINAL_BATCHES;
    double loss = 0;
    for (int batch = steps; batch < steps + batches; batch++)
        loss += model_forward(&r->net, r->corpus, (uint64_t)batch);
    return loss / batches;
}

static int compare_doubles(const void *left, const void *right)
{
    const double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

bool run_training(halfstep_context *context, const recipe *how, const text *corpus, int steps,
                  result *out)
{
    run *r = calloc(1, sizeof *r + (size_t)steps * sizeof(double));
    if (!r) {
        fprintf(stderr, "train_text: no memory for the model.\n");
        return false;
    }
    r->context = context;
    r->how = how;
    r->corpus = corpus;
    describe_job(r);

    printf("%-14s", how->name);
    const halfstep_status status = train(r, steps);
    printf("\n");
    if (status == HALFSTEP_OK) {
        qsort(r->step_seconds, (size_t)steps, sizeof(double), compare_doubles);
        *out = (result){final_loss(r, steps), r->step_seconds[steps / 2], r->progress.skipped};
    } else {
        fprintf(stderr, "train_text: %s: %s\n", how->name, halfstep_message(context));
    }
    free(r);
    return status == HALFSTEP_OK;
}
