/* Fits four fp16 weights with AdamW, an fp32 master, loss scaling and clipping. */
#include <halfstep.h>
#include <stdio.h>

/* You own every buffer, and state starts as zeros. */
static uint16_t weight[4], grad[4];
static float master[4], mean[4], variance[4];
static int64_t steps;

/* Stores the gradient of scale * |weight - goal|^2 / 2. */
static void backward(halfstep_context *context, float scale)
{
    const float goal[4] = {1, -2, 3, 0.5F};
    float scaled[4];
    for (int i = 0; i < 4; i++)
        scaled[i] = scale * (master[i] - goal[i]);
    halfstep_cast(context, grad, HALFSTEP_FP16, scaled, HALFSTEP_FP32, 4);
}

int main(void)
{
    halfstep_tensor tensor = {
        .size = 4, .weight = weight, .grad = grad, .master = master, .moments = {mean, variance}};
    tensor.weight_type = tensor.grad_type = HALFSTEP_FP16;
    tensor.steps = &steps;
    halfstep_group group = halfstep_group_of("adamw", &tensor, 1);
    group.lr = 0.02;
    halfstep_progress progress = {0};
    halfstep_scaler scaler = halfstep_dynamic_scaler(65536);
    halfstep_job job = halfstep_job_of(&group, 1, &progress);
    job.scaler = &scaler;
    job.max_grad_norm = 1;

    halfstep_context *context;
    halfstep_report report;
    char why[HALFSTEP_MESSAGE_SIZE];
    halfstep_status status = halfstep_create(NULL, &context, why);
    while (status == HALFSTEP_OK && progress.applied < 500) {
        backward(context, scaler.scale);
        status = halfstep_step(context, &job, &report); /* an overflow only skips a step */
    }

    if (status == HALFSTEP_OK)
        printf("weights %.1f %.1f %.1f %.1f, %d steps skipped\n", master[0], master[1], master[2],
               master[3], (int)progress.skipped);
    else
        fprintf(stderr, "%s\n", context ? halfstep_message(context) : why);
    halfstep_destroy(context);
    return status != HALFSTEP_OK;
}
