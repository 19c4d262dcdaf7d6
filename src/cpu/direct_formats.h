/* The variants that have a copy of the fast loop. The others reach one through the stage. */
#ifndef HALFSTEP_CPU_DIRECT_FORMATS_H
#define HALFSTEP_CPU_DIRECT_FORMATS_H

#include "cpu/batch_loop.h"

/* Weights, gradients, moments, coupled decay, and whether only Adam has it. Staging costs up to a
 * half more, and each line here lengthens the build. All in fp32 is always direct. */
#define FOR_EACH_DIRECT_FORMAT(X)                                                                  \
    X(WEIGHT_FP16_MASTER, HALFSTEP_FP16, HALFSTEP_MOMENTS_FP32, false, false)                      \
    X(WEIGHT_FP16_MASTER, HALFSTEP_FP16, HALFSTEP_MOMENTS_FP32, true, false)                       \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_FP32, false, false)                       \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_FP32, true, false)                        \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_FP32, HALFSTEP_MOMENTS_FP32, false, false)                       \
    X(WEIGHT_FP16_MASTER, HALFSTEP_FP32, HALFSTEP_MOMENTS_FP32, false, true)                       \
    X(WEIGHT_BF16_MASTER, HALFSTEP_BF16, HALFSTEP_MOMENTS_FP32, false, true)                       \
    X(WEIGHT_BF16_STOCHASTIC, HALFSTEP_BF16, HALFSTEP_MOMENTS_FP32, false, true)                   \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_BF16, false, true)                        \
    X(WEIGHT_BF16_STOCHASTIC, HALFSTEP_BF16, HALFSTEP_MOMENTS_BF16, false, true)                   \
    X(WEIGHT_FP16_STOCHASTIC, HALFSTEP_FP16, HALFSTEP_MOMENTS_FP32, false, true)                   \
    X(WEIGHT_FP32, HALFSTEP_FP32, HALFSTEP_MOMENTS_INT8, false, true)                              \
    X(WEIGHT_FP16_MASTER, HALFSTEP_FP16, HALFSTEP_MOMENTS_INT8, false, true)                       \
    X(WEIGHT_BF16_SPLIT, HALFSTEP_BF16, HALFSTEP_MOMENTS_INT8, false, true)                        \
    X(WEIGHT_BF16_STOCHASTIC, HALFSTEP_BF16, HALFSTEP_MOMENTS_INT8, false, true)

#define IS_FORMAT(v, c, weights_, grads_, moments_, coupled_, adam_only)                           \
    ((!(adam_only) || (v).rule == RULE_adam) && (v).weights == (weights_) &&                       \
     (v).grads == (grads_) && (v).moments == (moments_) && (c)->coupled == (coupled_))

KERNEL bool is_listed(variant v, const coefficients *c)
{
#define OR_IS(...) || IS_FORMAT(v, c, __VA_ARGS__)
    return v.moment_count == traits_of(v.rule).moments && (false FOR_EACH_DIRECT_FORMAT(OR_IS));
#undef OR_IS
}

/* The formats in which the fast loop sees a tensor. */
KERNEL variant direct_kind(variant v, const coefficients *c)
{
    if (is_listed(v, c))
        return v;
    v.moments = HALFSTEP_MOMENTS_FP32;
    /* The stage counts elements from 0, which would give a weight the wrong noise. */
    if (is_listed(v, c) && master_width(v.weights) != 0)
        return v;
    v.weights = WEIGHT_FP32;
    v.grads = HALFSTEP_FP32;
    return v;
}

KERNEL uint64_t update_by_format(rule_id rule, const planned_tensor *t, const variant *stored,
                                 const coefficients *c, uint64_t at, uint64_t end)
{
    const rule_traits traits = traits_of(rule);
    variant kind = t->kind;
    kind.rule = rule;
#define IF_FORMAT(weights_, grads_, moments_, coupled_, adam_only)                                 \
    if (IS_FORMAT(kind, c, weights_, grads_, moments_, coupled_, adam_only)) {                     \
        const variant listed = {rule, weights_, grads_, moments_, traits.moments};                 \
        return update_batches(t, listed, coupled_, stored, c, at, end);                            \
    }
    FOR_EACH_DIRECT_FORMAT(IF_FORMAT)
#undef IF_FORMAT
    variant v = {rule, WEIGHT_FP32, HALFSTEP_FP32, HALFSTEP_MOMENTS_FP32, traits.moments};
    if (traits.needs_momentum && kind.moment_count == 0) {
        v.moment_count = 0;
        return update_batches(t, v, c->coupled, stored, c, at, end);
    }
    if ((traits.options & HALFSTEP_AMSGRAD) != 0 && kind.moment_count == 3) {
        v.moment_count = 3;
        return update_batches(t, v, c->coupled, stored, c, at, end);
    }
    return c->coupled ? update_batches(t, v, true, stored, c, at, end)
                      : update_batches(t, v, false, stored, c, at, end);
}

/* A function for each rule keeps the compiler's work, and its register allocation, local. */
#define DEFINE_UPDATE(name)                                                                        \
    __attribute__((noinline)) static uint64_t update_##name(                                       \
        const planned_tensor *t, const variant *stored, const coefficients *c, uint64_t at,        \
        uint64_t end)                                                                              \
    {                                                                                              \
        return update_by_format(RULE_##name, t, stored, c, at, end);                               \
    }
FOR_EACH_RULE(DEFINE_UPDATE)
#undef DEFINE_UPDATE

/* update_batches, for a tensor whose kind is direct. */
KERNEL uint64_t update_directly(const planned_tensor *t, const variant *stored,
                                const coefficients *c, uint64_t at, uint64_t end)
{
#define IF_RULE(name)                                                                              \
    if (stored->rule == RULE_##name)                                                               \
        return update_##name(t, stored, c, at, end);
    FOR_EACH_RULE(IF_RULE)
#undef IF_RULE
    return at;
}

#endif
