#include "step/groups.h"

#include <stdio.h>

#include "rules/rules.h"

#define COMMON_OPTIONS (HALFSTEP_MAXIMIZE | HALFSTEP_DECOUPLED_DECAY | HALFSTEP_FIXED_DECAY)

typedef struct named_rule {
    const char *name;
    rule_id id;
    uint64_t implied_options;
    double weight_decay;
} named_rule;

static const named_rule named_rules[] = {{"adamw", RULE_adam, HALFSTEP_DECOUPLED_DECAY, 1e-2},
#define NAMED(name) {#name, RULE_##name, 0, 0},
                                         FOR_EACH_RULE(NAMED)
#undef NAMED
};

enum { NAMED_RULE_COUNT = sizeof named_rules / sizeof named_rules[0] };

static const named_rule *find_rule(const char *name)
{
    for (size_t i = 0; name && i < NAMED_RULE_COUNT; i++)
        if (strcmp(name, named_rules[i].name) == 0)
            return &named_rules[i];
    return NULL;
}

void halfstep_group_init(halfstep_group *group, size_t group_size, const char *rule)
{
    if (!group)
        return;
    halfstep_group defaults = {.rule = rule};
    const named_rule *found = find_rule(rule);
    if (found) {
        const rule_traits traits = traits_of(found->id);
        defaults.options = traits.default_options | found->implied_options;
        defaults.lr = traits.lr;
        defaults.beta1 = traits.beta1;
        defaults.beta2 = traits.beta2;
        defaults.eps = traits.eps;
        defaults.weight_decay = found->weight_decay;
    }
    memset(group, 0, group_size);
    memcpy(group, &defaults, group_size < sizeof defaults ? group_size : sizeof defaults);
}

int halfstep_moment_count(const halfstep_group *group)
{
    const named_rule *found = group ? find_rule(group->rule) : NULL;
    if (!found)
        return -1;
    const rule_traits traits = traits_of(found->id);
    if (traits.needs_momentum && group->momentum == 0)
        return 0;
    return traits.moments + ((group->options & traits.options & HALFSTEP_AMSGRAD) != 0);
}

static halfstep_status refuse_rule(const char *name, size_t index, char *message)
{
    char known[160] = "";
    for (size_t i = 0; i < NAMED_RULE_COUNT; i++) {
        /* Private to Python's DeepSpeedCPUAdam.rollback_subgroup. It counts a step as every rule
         * does, so its caller lowers *steps by one both before and after. */
        if (named_rules[i].id == RULE_undo_adam)
            continue;
        const size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                       named_rules[i].name);
    }
    return halfstep_refuse(message, "group %zu: there is no rule \"%.64s\". Choose one of: %s.",
                           index, name ? name : "", known);
}

static halfstep_status check_options(const halfstep_group *g, rule_id rule, size_t index,
                                     char *message)
{
    static const char *const names[] = {"maximize", "decoupled_decay",    "fixed_decay",
                                        "amsgrad",  "no_bias_correction", "eps_before_correction",
                                        "rectify",  "degenerate_to_sgd",  "nesterov"};
    const uint64_t foreign = g->options & ~(traits_of(rule).options | COMMON_OPTIONS);
    if (foreign != 0) {
        const size_t bit = (size_t)__builtin_ctzll(foreign);
        return halfstep_refuse(
            message, "group %zu: %s does not have the option 1 << %zu (%s). Leave it out.", index,
            g->rule, bit, bit < sizeof names / sizeof *names ? names[bit] : "unknown");
    }
    if ((g->options & HALFSTEP_NESTEROV) != 0 && (g->momentum == 0 || g->dampening != 0))
        return halfstep_refuse(
            message, "group %zu: nesterov needs a momentum above 0 and no dampening.", index);
    return HALFSTEP_OK;
}

static halfstep_status check_ranges(const halfstep_group *g, double lr, size_t index, char *message)
{
    const double below_one = 1 - DBL_EPSILON / 2;
    const char *const size = "a finite number, 0 or more", *const rate = "at least 0 and below 1";
    const struct {
        const char *name;
        double value, lowest, highest;
        const char *wanted;
    } settings[] = {
        {"lr", lr, 0, FLT_MAX, size},
        {"beta1", g->beta1, 0, below_one, rate},
        {"beta2", g->beta2, 0, below_one, rate},
        {"eps", g->eps, 0, FLT_MAX, size},
        {"weight_decay", g->weight_decay, 0, FLT_MAX, size},
        {"momentum", g->momentum, 0, FLT_MAX, size},
        {"dampening", g->dampening, -FLT_MAX, FLT_MAX, "a finite number"},
    };
    for (size_t i = 0; i < sizeof settings / sizeof settings[0]; i++)
        if (!(settings[i].value >= settings[i].lowest && settings[i].value <= settings[i].highest))
            return halfstep_refuse(message, "group %zu: %s is %g. It must be %s.", index,
                                   settings[i].name, settings[i].value, settings[i].wanted);
    return HALFSTEP_OK;
}

halfstep_status halfstep_plan_group(halfstep_context *context, const halfstep_group *group,
                                    size_t index, planned_group *planned, variant *kind)
{
    const named_rule *rule = find_rule(group->rule);
    if (!rule)
        return refuse_rule(group->rule, index, context->message);
    if ((uintptr_t)group->device_lr % sizeof(float) != 0)
        return halfstep_refuse(context->message, "group %zu: device_lr is not aligned for a float.",
                               index);
    double lr = group->lr;
    if (group->device_lr)
        lr = context->cpu ? *group->device_lr : 0;
    halfstep_status status = check_ranges(group, lr, index, context->message);
    if (status == HALFSTEP_OK)
        status = check_options(group, rule->id, index, context->message);
    /* fabs clears the sign of -0. */
    *planned = (planned_group){{group->options | rule->implied_options, fabs(lr), group->beta1,
                                group->beta2, group->eps, group->weight_decay, group->momentum,
                                group->dampening},
                               group->device_lr};
    kind->rule = rule->id;
    kind->moment_count = halfstep_moment_count(group);
    return status;
}
