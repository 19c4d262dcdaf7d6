#include "step/tensors.h"

static halfstep_status check_buffer(const tensor_check *c, const char *what, const void *buffer,
                                    uint64_t count, size_t width)
{
    const char *problem = buffer_problem(buffer, count, width);
    if (problem)
        return halfstep_refuse_tensor(c->message, c->where,
                                      "%s %s. It needs %llu bytes, aligned to %zu.", what, problem,
                                      (unsigned long long)count * width, width);
    return HALFSTEP_OK;
}

static halfstep_status refuse_type(const tensor_check *c, const char *field, halfstep_type type)
{
    return halfstep_refuse_tensor(c->message, c->where,
                                  "%s is %d. Use HALFSTEP_FP32, HALFSTEP_FP16 or HALFSTEP_BF16.",
                                  field, (int)type);
}

halfstep_status halfstep_plan_size(const tensor_check *c)
{
    if (c->tensor->size > MAX_ELEMENTS)
        return halfstep_refuse_tensor(c->message, c->where,
                                      "size is %llu, and the limit is 2^48 elements.",
                                      (unsigned long long)c->tensor->size);
    c->planned->size = c->tensor->size;
    return HALFSTEP_OK;
}

halfstep_status halfstep_plan_grad(const tensor_check *c)
{
    const halfstep_tensor *t = c->tensor;
    if (!is_type(t->grad_type))
        return refuse_type(c, "grad_type", t->grad_type);
    if ((t->flags & ~(uint64_t)HALFSTEP_TENSOR_REPLICA) != 0)
        return halfstep_refuse_tensor(c->message, c->where, "flags has an unknown bit set.");
    c->planned->grad = t->grad;
    c->planned->kind.grads = t->grad_type;
    c->planned->in_norm = (t->flags & HALFSTEP_TENSOR_REPLICA) == 0;
    return check_buffer(c, "grad", t->grad, t->size, type_width(t->grad_type));
}

static halfstep_status choose_weight_format(const tensor_check *c, weight_format *format)
{
    const halfstep_master master = c->tensor->master_format;
    const bool fp16 = c->tensor->weight_type == HALFSTEP_FP16;
    if (!is_type(c->tensor->weight_type))
        return refuse_type(c, "weight_type", c->tensor->weight_type);
    /* A forgotten type is zero, and stepping 16-bit buffers as floats would overrun them. */
    if (c->tensor->weight_type == HALFSTEP_FP32 && c->tensor->master)
        return halfstep_refuse_tensor(
            c->message, c->where,
            "it has a master, but weight_type is HALFSTEP_FP32 (0), which takes none. For a 16-bit "
            "weight set weight_type and grad_type; otherwise leave master NULL.");
    if (c->tensor->weight_type == HALFSTEP_FP32)
        *format = WEIGHT_FP32;
    else if (master == HALFSTEP_MASTER_FP32)
        *format = fp16 ? WEIGHT_FP16_MASTER : WEIGHT_BF16_MASTER;
    else if (master == HALFSTEP_MASTER_STOCHASTIC)
        *format = fp16 ? WEIGHT_FP16_STOCHASTIC : WEIGHT_BF16_STOCHASTIC;
    else if (master != HALFSTEP_MASTER_SPLIT)
        return halfstep_refuse_tensor(c->message, c->where,
                                      "master_format is %d. Use a HALFSTEP_MASTER_* value.",
                                      (int)master);
    else if (fp16)
        return halfstep_refuse_tensor(
            c->message, c->where,
            "a split master is exact only for bf16. Give an fp16 weight an fp32 master.");
    else
        *format = WEIGHT_BF16_SPLIT;
    return HALFSTEP_OK;
}

halfstep_status halfstep_plan_weight(const tensor_check *c)
{
    const halfstep_tensor *t = c->tensor;
    halfstep_status status = choose_weight_format(c, &c->planned->kind.weights);
    if (status == HALFSTEP_OK)
        status = check_buffer(c, "weight", t->weight, t->size, type_width(t->weight_type));
    if (status == HALFSTEP_OK)
        status =
            check_buffer(c, "master", t->master, t->size, master_width(c->planned->kind.weights));
    c->planned->weight = t->weight;
    c->planned->master = t->master;
    return status;
}

halfstep_status halfstep_plan_moment(const tensor_check *c, int index)
{
    static const char *const values[] = {"moments[0]", "moments[1]", "moments[2]"};
    static const char *const scales[] = {"moment_scales[0]", "moment_scales[1]",
                                         "moment_scales[2]"};
    const halfstep_tensor *t = c->tensor;
    const halfstep_moments format = t->moment_format;
    if (format != HALFSTEP_MOMENTS_FP32 && format != HALFSTEP_MOMENTS_BF16 &&
        format != HALFSTEP_MOMENTS_INT8)
        return halfstep_refuse_tensor(c->message, c->where,
                                      "moment_format is %d. Use a HALFSTEP_MOMENTS_* value.",
                                      (int)format);
    c->planned->kind.moments = format;
    c->planned->moments[index] = t->moments[index];
    c->planned->moment_scales[index] = t->moment_scales[index];
    const halfstep_status status =
        check_buffer(c, values[index], t->moments[index], t->size, moment_width(format));
    if (status != HALFSTEP_OK || format != HALFSTEP_MOMENTS_INT8)
        return status;
    return check_buffer(c, scales[index], t->moment_scales[index], int8_blocks_in(t->size),
                        sizeof(float));
}

halfstep_status halfstep_plan_steps(const tensor_check *c, bool readable)
{
    const halfstep_tensor *t = c->tensor;
    const halfstep_status status = check_buffer(c, "steps", t->steps, 1, sizeof *t->steps);
    if (status == HALFSTEP_OK && readable && !is_step_count(*t->steps))
        return halfstep_refuse_tensor(
            c->message, c->where, "its step count is %lld. Start it at 0.", (long long)*t->steps);
    c->planned->steps = t->steps;
    c->planned->noise_id = t->noise_id;
    c->planned->first_index = t->first_index;
    return status;
}
