#include "support/harness.h"
#include "support/reference.h"

enum { SIZE = 133 };

static const uint64_t UNDOABLE = HALFSTEP_DECOUPLED_DECAY | HALFSTEP_FIXED_DECAY |
                                 HALFSTEP_MAXIMIZE | HALFSTEP_NO_BIAS_CORRECTION |
                                 HALFSTEP_EPS_BEFORE_CORRECTION;

/* A model, and where float64 says that it should be. */
typedef struct run {
    model *m;
    uint64_t seed;
    reference_element expected[SIZE];
} run;

static run start_run(format f, uint64_t options, double beta1)
{
    run r = {.m = model_create(1), .seed = options + 1};
    halfstep_group *group = model_add_group(r.m, "adam");
    group->options = options;
    group->lr = 0.03;
    group->beta1 = beta1;
    group->beta2 = 0.9;
    group->eps = 1e-3;
    group->weight_decay = 0.02;
    const halfstep_tensor *t = model_add_tensor(r.m, f, SIZE);
    fill_random(t->weight, t->weight_type, SIZE, -6, -1, &r.seed);
    for (int i = 0; i < SIZE; i++)
        r.expected[i].part[HALFSTEP_WEIGHT] = load_value(t->weight, t->weight_type, i);
    return r;
}

static void step_on_new_gradients(run *r)
{
    const halfstep_tensor *t = r->m->tensors;
    fill_random(gradient_of(t), t->grad_type, SIZE, -2, 0, &r->seed);
    apply_steps(r->m, 1);
}

static void step_for_good(run *r)
{
    const halfstep_tensor *t = r->m->tensors;
    step_on_new_gradients(r);
    for (int i = 0; i < SIZE; i++)
        reference_update(r->m->groups, *t->steps, load_value(t->grad, t->grad_type, i),
                         &r->expected[i]);
}

static void undo(model *m)
{
    m->groups[0].rule = "undo_adam";
    --*m->tensors->steps;
    apply_steps(m, 1);
    --*m->tensors->steps;
    m->groups[0].rule = "adam";
}

/* A step moves each part by about 1e-2 or more. */
static void assert_where_expected(const run *r, halfstep_part part)
{
    float *values = read_part(r->m->tensors, part);
    for (int i = 0; i < SIZE; i++)
        require(fabs(values[i] - r->expected[i].part[part]) <= 2e-6,
                "options %#x, step %d: part %d of element %d is %.9g, not %.9g",
                (unsigned)r->m->groups[0].options, (int)*r->m->tensors->steps, part, i, values[i],
                r->expected[i].part[part]);
    free(values);
}

static void assert_undone_steps_leave_no_trace(format f, uint64_t options)
{
    run r = start_run(f, options, 0.8);
    for (int step = 0; step < 4; step++) {
        step_on_new_gradients(&r);
        undo(r.m);
        assert_int_equal(*r.m->tensors->steps, step);
        assert_where_expected(&r, HALFSTEP_WEIGHT);
        assert_where_expected(&r, HALFSTEP_FIRST_MOMENT);
        assert_where_expected(&r, HALFSTEP_SECOND_MOMENT);
        step_for_good(&r);
    }
    model_destroy(r.m);
}

TEST(test_an_undone_step_leaves_no_trace_with_any_options)
{
    for (uint64_t options = 0; options <= UNDOABLE; options++)
        if ((options & ~(UNDOABLE & reference_rules[0].options)) == 0)
            assert_undone_steps_leave_no_trace(PLAIN_FP32, options);
}

TEST(test_an_undone_step_leaves_no_trace_in_any_exact_master)
{
    for (size_t i = 0; i < EXACT_WEIGHT_FORMATS; i++)
        assert_undone_steps_leave_no_trace(format_at(i), HALFSTEP_DECOUPLED_DECAY);
}

TEST(test_undoing_the_first_step_leaves_moments_of_exactly_zero)
{
    run r = start_run(PLAIN_FP32, 0, 0.8);
    step_on_new_gradients(&r);
    undo(r.m);
    for (int i = 0; i < SIZE; i++) {
        assert_exactly(read_element(r.m->tensors, HALFSTEP_FIRST_MOMENT, i), 0);
        assert_exactly(read_element(r.m->tensors, HALFSTEP_SECOND_MOMENT, i), 0);
    }
    model_destroy(r.m);
}

TEST(test_undoing_a_spike_leaves_no_negative_second_moment)
{
    run r = start_run(PLAIN_FP32, 0, 0.8);
    step_for_good(&r);
    fill_random(gradient_of(r.m->tensors), HALFSTEP_FP32, SIZE, 20, 24, &r.seed);
    apply_steps(r.m, 1);
    r.m->job.grad_factor = 1 + 0x1p-20; /* as a gradient that was rounded otherwise */
    undo(r.m);
    assert_true(model_is_sound(r.m));
    model_destroy(r.m);
}

TEST(test_a_second_moment_undone_to_far_below_zero_is_zero_and_not_an_overflow)
{
    model *m = uniform_model(PLAIN_FP32, 4, 1, 1);
    m->groups->beta2 = 1e-30;
    apply_steps(m, 2);
    m->job.grad_factor = 1e6;
    undo(m);
    assert_int_equal(m->report->saturated, 0);
    assert_exactly(read_mean(m->tensors, HALFSTEP_SECOND_MOMENT), 0);
    model_destroy(m);
}

TEST(test_a_beta_of_zero_still_gives_the_weight_back)
{
    run r = start_run(PLAIN_FP32, 0, 0);
    step_for_good(&r);
    step_on_new_gradients(&r);
    undo(r.m);
    assert_where_expected(&r, HALFSTEP_WEIGHT);
    step_for_good(&r);
    assert_where_expected(&r, HALFSTEP_WEIGHT);
    assert_where_expected(&r, HALFSTEP_FIRST_MOMENT);
    model_destroy(r.m);
}

TEST(test_amsgrad_cannot_be_undone)
{
    run r = start_run(PLAIN_FP32, HALFSTEP_AMSGRAD, 0.8);
    r.m->groups[0].rule = "undo_adam";
    assert_int_equal(halfstep_step(context, &r.m->job, r.m->report), HALFSTEP_INVALID);
    assert_contains(halfstep_message(context), "undo_adam");
    model_destroy(r.m);
}

TEST(test_undoing_with_the_wrong_gradient_poisons_nothing)
{
    const double wrong[] = {3, 1e30};
    for (size_t i = 0; i < 2 * COUNT_OF(wrong); i++) {
        const bool forgetful = i >= COUNT_OF(wrong);
        model *m = uniform_model(PLAIN_FP32, 128, 1, 1);
        if (forgetful)
            m->groups->beta1 = m->groups->beta2 = 0;
        apply_steps(m, 2);
        m->groups->rule = "undo_adam";
        m->job.flags = HALFSTEP_NO_FINITE_CHECK;
        store_bits(gradient_of(m->tensors), HALFSTEP_FP32, 17, encode(HALFSTEP_FP32, wrong[i % 2]));
        store_bits(gradient_of(m->tensors), HALFSTEP_FP32, 127, encode(HALFSTEP_FP32, 0.5));
        apply_steps(m, 1);
        assert_true(model_is_sound(m));
        if (forgetful) {
            assert_exactly(read_element(m->tensors, HALFSTEP_FIRST_MOMENT, 127), 0);
            assert_exactly(read_element(m->tensors, HALFSTEP_SECOND_MOMENT, 127), 0);
        } else if (i == 0) {
            assert_exactly(read_element(m->tensors, HALFSTEP_SECOND_MOMENT, 17), 0);
        } else {
            assert_int_equal(m->report->saturated, 1);
        }
        model_destroy(m);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_undone_step_leaves_no_trace_with_any_options),
        cmocka_unit_test(test_an_undone_step_leaves_no_trace_in_any_exact_master),
        cmocka_unit_test(test_undoing_the_first_step_leaves_moments_of_exactly_zero),
        cmocka_unit_test(test_undoing_a_spike_leaves_no_negative_second_moment),
        cmocka_unit_test(test_a_second_moment_undone_to_far_below_zero_is_zero_and_not_an_overflow),
        cmocka_unit_test(test_a_beta_of_zero_still_gives_the_weight_back),
        cmocka_unit_test(test_amsgrad_cannot_be_undone),
        cmocka_unit_test(test_undoing_with_the_wrong_gradient_poisons_nothing),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
