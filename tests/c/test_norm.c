#include "support/harness.h"

#include <float.h>

static double norm_in_float64(const halfstep_tensor *t)
{
    double sum = 0;
    for (uint64_t i = 0; i < t->size; i++) {
        double value = load_value(t->grad, t->grad_type, i);
        sum += value * value;
    }
    return sqrt(sum);
}

/* Scans tensors that have only what a scan reads. */
static halfstep_totals scan(const halfstep_tensor *tensors, size_t count)
{
    halfstep_group group = halfstep_group_of("adamw", tensors, count);
    halfstep_job job = halfstep_job_of(&group, 1, NULL);
    halfstep_totals totals = {-1, -1, {0}};
    assert_ok(halfstep_scan(context, &job, &totals));
    return totals;
}

static halfstep_tensor bare_gradient(halfstep_type type, uint64_t size)
{
    return (halfstep_tensor){
        .size = size, .grad_type = type, .grad = allocate_zeros(size, type_bytes(type))};
}

TEST(test_fp16_gradients_whose_norm_exceeds_fp16_are_clipped_to_the_limit)
{
    model *m = model_create(1);
    model_add_group(m, "sgd")->lr = 1;
    const halfstep_tensor *t = model_add_tensor(m, MASTERED_FP16, 3);
    set_gradients(t, 6e4);
    fill_value(gradient_of(t), HALFSTEP_FP16, 1, 1);
    m->job.max_grad_norm = 1;
    apply_steps(m, 1);
    assert_close(m->report->grad_norm, 84853, 0.5);
    float *moved = read_part(t, HALFSTEP_WEIGHT);
    assert_relative(moved[0], -1 / 84852.8137, 1e-6);
    assert_relative(moved[2], -sqrt(0.5), 1e-6);
    free(moved);
    model_destroy(m);
}

TEST(test_the_norm_is_right_where_fp32_squares_overflow_or_vanish)
{
    static const double values[] = {1e20, 1e-25, FLT_MAX, FLT_MIN, 0x1p-149, 0};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        model *m = uniform_model(PLAIN_FP32, 100, 1, values[i]);
        m->job.max_grad_norm = 1;
        apply_steps(m, 1);
        assert_relative(m->report->grad_norm, 10 * values[i], 1e-6);
        assert_relative(read_mean(m->tensors, HALFSTEP_FIRST_MOMENT) + 1e-20,
                        values[i] > 1 ? 0.01 : 1e-20, 1e-5);
        model_destroy(m);
    }
}

TEST(test_the_norm_is_within_1e_6_at_every_magnitude_and_spread)
{
    uint64_t seed = 1;
    for (halfstep_type type = HALFSTEP_FP32; type <= HALFSTEP_BF16; type++) {
        for (int highest = -149; highest <= 127; highest += 3) {
            halfstep_tensor t = bare_gradient(type, 1 + random_below(&seed, 1500));
            int spread = (int)random_below(&seed, 4);
            fill_random(gradient_of(&t), type, t.size, highest - 9 * spread * spread, highest,
                        &seed);
            double largest = 0;
            for (uint64_t i = 0; i < t.size; i++)
                largest = fmax(largest, fabs(load_value(t.grad, type, i)));
            halfstep_totals totals = scan(&t, 1);
            assert_relative(sqrt(totals.sum_of_squares), norm_in_float64(&t), 1e-6);
            assert_exactly(totals.largest, largest);
            free(gradient_of(&t));
        }
    }
}

/* Equal terms make every addition round the same way. */
TEST(test_the_norm_of_equal_values_does_not_drift)
{
    uint64_t seed = 2;
    halfstep_tensor t = bare_gradient(HALFSTEP_FP32, 1 << 14);
    for (int trial = 0; trial < 60; trial++) {
        float value;
        fill_random(&value, HALFSTEP_FP32, 1, 0, 0, &seed);
        fill_value(gradient_of(&t), HALFSTEP_FP32, t.size, value);
        assert_relative(sqrt(scan(&t, 1).sum_of_squares), 128 * fabs((double)value), 1e-6);
    }
    free(gradient_of(&t));
}

/* After each 1 come values whose squares are just under half an ulp of it. */
TEST(test_small_values_behind_large_ones_still_count)
{
    halfstep_tensor t = bare_gradient(HALFSTEP_FP32, 1 << 16);
    for (uint64_t large = 1; large <= 1024; large *= 4) {
        fill_value(gradient_of(&t), HALFSTEP_FP32, t.size, 0x1.fep-13);
        fill_value(gradient_of(&t), HALFSTEP_FP32, large, 1);
        assert_relative(sqrt(scan(&t, 1).sum_of_squares), norm_in_float64(&t), 1e-6);
    }
    free(gradient_of(&t));
}

TEST(test_the_same_values_as_1_or_3_or_100_tensors_have_the_same_norm)
{
    enum { SIZE = 30300 };
    static const size_t counts[] = {1, 3, 100};
    uint64_t seed = 3;
    for (halfstep_type type = HALFSTEP_FP32; type <= HALFSTEP_BF16; type++) {
        halfstep_tensor whole = bare_gradient(type, SIZE), pieces[100];
        fill_random(gradient_of(&whole), type, SIZE, -6, 1, &seed);
        for (size_t c = 0; c < COUNT_OF(counts); c++) {
            for (size_t i = 0; i < counts[c]; i++) {
                pieces[i] = whole;
                pieces[i].size = SIZE / counts[c];
                pieces[i].grad = (const char *)whole.grad + i * pieces[i].size * type_bytes(type);
            }
            assert_relative(sqrt(scan(pieces, counts[c]).sum_of_squares), norm_in_float64(&whole),
                            1e-6);
        }
        free(gradient_of(&whole));
    }
}

TEST(test_a_replica_is_checked_but_left_out_of_the_norm)
{
    model *m = uniform_model(PLAIN_FP32, 4, 1, 3);
    halfstep_tensor *replica = model_add_tensor(m, PLAIN_FP32, 4);
    replica->flags = HALFSTEP_TENSOR_REPLICA;
    set_gradients(replica, 100);
    apply_steps(m, 1);
    assert_exactly(m->report->grad_norm, 6);
    assert_int_equal(*replica->steps, 1);
    set_gradients(replica, NAN);
    assert_int_equal(try_step(m), HALFSTEP_SKIPPED_NONFINITE);
    model_destroy(m);
}

TEST(test_a_scan_reports_infinity_and_leaves_the_gradients_alone)
{
    const float grad[] = {1, 2, INFINITY};
    halfstep_tensor t = {.size = 3, .grad = grad};
    halfstep_totals totals = scan(&t, 1);
    assert_exactly(totals.sum_of_squares, INFINITY);
    assert_exactly(totals.largest, INFINITY);
    assert_true(grad[0] == 1 && grad[1] == 2 && isinf(grad[2]));
}

TEST(test_no_gradients_have_a_norm_of_zero)
{
    halfstep_totals totals = scan(NULL, 0);
    assert_exactly(totals.sum_of_squares, 0);
    assert_exactly(totals.largest, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_fp16_gradients_whose_norm_exceeds_fp16_are_clipped_to_the_limit),
        cmocka_unit_test(test_the_norm_is_right_where_fp32_squares_overflow_or_vanish),
        cmocka_unit_test(test_the_norm_is_within_1e_6_at_every_magnitude_and_spread),
        cmocka_unit_test(test_the_norm_of_equal_values_does_not_drift),
        cmocka_unit_test(test_small_values_behind_large_ones_still_count),
        cmocka_unit_test(test_the_same_values_as_1_or_3_or_100_tensors_have_the_same_norm),
        cmocka_unit_test(test_a_replica_is_checked_but_left_out_of_the_norm),
        cmocka_unit_test(test_a_scan_reports_infinity_and_leaves_the_gradients_alone),
        cmocka_unit_test(test_no_gradients_have_a_norm_of_zero),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
