#include "scenario.h"

#include "reference.h"

#define PICK(seed, ...)                                                                            \
    ((const double[]){__VA_ARGS__}[random_below(seed, COUNT_OF(((const double[]){__VA_ARGS__})))])

enum { MAX_TENSORS_IN_GROUP = SCENARIO_TENSORS / SCENARIO_GROUPS };

static void add_random_group(model *m, bool extreme, uint64_t *seed)
{
    const reference_rule *rule = &reference_rules[random_below(seed, REFERENCE_RULES)];
    halfstep_group *group = model_add_group(m, rule->name);
    group->options = random_bits(seed) & rule->options;
    group->lr = extreme ? PICK(seed, 1e-3, 1, 1e4, 1e30) : PICK(seed, 0, 1e-5, 1e-3, 0.1);
    group->beta1 = PICK(seed, 0, 0.5, 0.9);
    group->beta2 = PICK(seed, 0, 0.95, 0.999);
    group->eps = PICK(seed, 0, 1e-16, 1e-8, 1e-3);
    group->weight_decay = PICK(seed, 0, 0.01, 0.5);
    bool nesterov = group->options & HALFSTEP_NESTEROV;
    group->momentum = nesterov ? 0.9 : PICK(seed, 0, 0.5, 0.9);
    group->dampening = nesterov ? 0 : PICK(seed, 0, 0.25);
    if (random_below(seed, 8) == 0)
        model_add_float(m, &group->device_lr, 0x1p-7F);
}

/* Half of the sizes are next to a power of two, where loops change from body to tail. */
static uint64_t random_size(uint64_t limit, uint64_t *seed)
{
    uint64_t size = random_below(seed, limit + 1);
    if (random_below(seed, 2))
        return size;
    size = UINT64_C(1) << random_below(seed, 20);
    while (size > limit)
        size /= 2;
    return size + random_below(seed, 3) - 1;
}

static void choose_job_settings(model *m, uint64_t *seed)
{
    m->job.seed = random_bits(seed);
    m->job.grad_factor = PICK(seed, 1, 1, 0.125, 0.3);
    if (random_below(seed, 5) == 0) {
        m->job.flags = HALFSTEP_NO_FINITE_CHECK;
        return;
    }
    m->job.max_grad_norm = PICK(seed, 0, 0.01, 1, 1e6);
    if (random_below(seed, 2)) {
        halfstep_scaler scaler = halfstep_dynamic_scaler((float)PICK(seed, 0.25, 3, 1024));
        scaler.growth_interval = 2;
        model_add_scaler(m, scaler);
    }
}

model *scenario_create(scenario s)
{
    model *m = model_create(SCENARIO_TENSORS);
    m->misalignment = s.misalignment;
    choose_job_settings(m, &s.seed);
    for (uint64_t groups = 1 + random_below(&s.seed, SCENARIO_GROUPS); groups > 0; groups--) {
        add_random_group(m, s.extreme, &s.seed);
        for (uint64_t count = 1 + random_below(&s.seed, MAX_TENSORS_IN_GROUP); count > 0; count--) {
            format f = format_at(random_below(&s.seed, ALL_FORMATS));
            uint64_t size =
                m->tensor_count == 0 && s.max_size >= SHARED_SIZE
                    ? s.max_size
                    : random_size(s.max_size < SHARED_SIZE ? s.max_size : SHARED_SIZE / 8, &s.seed);
            halfstep_tensor *t = model_add_tensor(m, f, size);
            t->first_index = (uint64_t)PICK(&s.seed, 0, 0, 1001, 0x1p32 - 77);
            *t->steps = (int64_t)PICK(&s.seed, 0, 0, 4, 1e5);
            fill_random(t->weight, f.weight, t->size, s.extreme ? -150 : -12, s.extreme ? 140 : 1,
                        &s.seed);
        }
    }
    return m;
}

void scenario_fill_gradients(model *m, scenario s, int step)
{
    uint64_t seed = random_bits(&s.seed) + (uint64_t)step;
    int highest = (int)(s.extreme ? PICK(&seed, -120, -65, 15, 58, 62, 127) : PICK(&seed, -9, 3));
    int lowest = highest - (int)(s.extreme ? PICK(&seed, 0, 30, 200) : PICK(&seed, 2, 20));
    for (halfstep_tensor *t = m->tensors; t < m->tensors + m->tensor_count; t++) {
        fill_random(gradient_of(t), t->grad_type, t->size, lowest, highest, &seed);
        if (t->size > 0 && random_below(&seed, 30) == 0) {
            uint32_t infinity_or_nan = infinity_bits(t->grad_type) + random_below(&seed, 2);
            store_bits(gradient_of(t), t->grad_type, random_below(&seed, t->size), infinity_or_nan);
        }
    }
}
