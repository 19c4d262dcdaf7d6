/* A context remembers its last plan, which must never show. */
#include "support/harness.h"

static model *two_groups(void)
{
    model *m = uniform_model(PLAIN_FP32, 4, 1, 1);
    set_gradients(model_add_tensor(m, PLAIN_FP32, 4), 1);
    model_add_group(m, "adamw");
    assert_ok(halfstep_check(context, &m->job));
    return m;
}

static double scanned_squares(model *m)
{
    assert_ok(halfstep_scan(context, &m->job, m->totals));
    return m->totals->sum_of_squares;
}

TEST(test_a_tensor_that_moves_to_another_group_takes_its_settings)
{
    model *m = two_groups();
    m->groups[0].tensor_count = 1;
    m->groups[1] = halfstep_group_of("adamw", &m->tensors[1], 1);
    m->groups[1].lr = 0.5;
    apply_steps(m, 1);
    assert_close(read_mean(&m->tensors[1], HALFSTEP_WEIGHT), -0.5, 1e-6);
    model_destroy(m);
}

TEST(test_a_new_gradient_and_name_are_used)
{
    static const float moved[4] = {0, 0, 0, INFINITY};
    model *m = two_groups();
    m->job.tensor_reports = NULL;
    m->tensors[1].grad = moved;
    m->tensors[1].name = "renamed";
    assert_int_equal(try_step(m), HALFSTEP_SKIPPED_NONFINITE);
    assert_contains(halfstep_message(context), "\"renamed\": the gradient is NaN or infinite");
    model_destroy(m);
}

TEST(test_a_scan_accepts_without_a_message_what_a_step_would_refuse)
{
    model *m = two_groups();
    m->tensors[1].grad = m->tensors[0].weight;
    assert_exactly(scanned_squares(m), 8);
    assert_string_equal(halfstep_message(context), "");
    model_destroy(m);
}

TEST(test_a_scan_knows_a_repeat_by_its_weight_and_gradient)
{
    model *m = two_groups();
    const void *other = m->tensors[1].grad;
    m->tensors[1] = m->tensors[0];
    m->tensors[1].grad = other;
    assert_exactly(scanned_squares(m), 8);
    m->tensors[1].grad = m->tensors[0].grad;
    assert_exactly(scanned_squares(m), 4);
    m->tensors[0].weight = m->tensors[1].weight = NULL;
    assert_exactly(scanned_squares(m), 8);
    model_destroy(m);
}

TEST(test_a_job_without_tensors_may_use_the_memory_of_an_earlier_job)
{
    model *m = uniform_model(PLAIN_FP32, 40, 0, 1);
    m->tensors[0].grad = m->tensors[0].weight;
    assert_int_equal(halfstep_check(context, &m->job), HALFSTEP_INVALID);
    const halfstep_job empty = halfstep_job_of(NULL, 0, m->tensors[0].weight);
    assert_ok(halfstep_step(context, &empty, m->report));
    model_destroy(m);
}

TEST(test_an_empty_gradient_overlaps_nothing)
{
    model *m = two_groups();
    m->tensors[1].size = 0;
    m->tensors[1].grad = (const float *)m->tensors[0].weight + 2;
    apply_steps(m, 1);
    assert_int_equal(*m->tensors[1].steps, 1);
    model_destroy(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_tensor_that_moves_to_another_group_takes_its_settings),
        cmocka_unit_test(test_a_new_gradient_and_name_are_used),
        cmocka_unit_test(test_a_scan_accepts_without_a_message_what_a_step_would_refuse),
        cmocka_unit_test(test_a_scan_knows_a_repeat_by_its_weight_and_gradient),
        cmocka_unit_test(test_a_job_without_tensors_may_use_the_memory_of_an_earlier_job),
        cmocka_unit_test(test_an_empty_gradient_overlaps_nothing),
    };
    return run_on_default_target(tests, COUNT_OF(tests));
}
