/* Tests that need about 9 GB of memory: `make test-slow`. */
#include "support/harness.h"

TEST(test_the_first_boundary_and_last_of_2_to_the_31_plus_17_elements_are_stepped)
{
    const uint64_t boundary = UINT64_C(1) << 31, size = boundary + 17;
    const uint64_t marked[] = {0, boundary / 2, boundary - 1, boundary, boundary + 1, size - 1};
    /* Untouched pages of the gradient take no memory. */
    uint16_t *weight = allocate_zeros(size, 2), *grad = allocate_zeros(size, 2);
    int64_t steps = 0;
    halfstep_tensor tensor = {.size = size,
                              .weight_type = HALFSTEP_BF16,
                              .grad_type = HALFSTEP_BF16,
                              .master_format = HALFSTEP_MASTER_STOCHASTIC,
                              .moment_format = HALFSTEP_MOMENTS_INT8,
                              .weight = weight,
                              .grad = grad,
                              .steps = &steps};
    for (int i = 0; i < 2; i++) {
        tensor.moments[i] = allocate_zeros(size, 1);
        tensor.moment_scales[i] = allocate_zeros(size / HALFSTEP_INT8_BLOCK + 1, sizeof(float));
    }
    halfstep_group group = halfstep_group_of("adamw", &tensor, 1);
    halfstep_progress progress = {0};
    halfstep_job job = halfstep_job_of(&group, 1, &progress);
    halfstep_report report;

    grad[size - 1] = (uint16_t)encode(HALFSTEP_BF16, NAN);
    assert_ok(halfstep_step(context, &job, &report));
    assert_int_equal(report.outcome, HALFSTEP_SKIPPED_NONFINITE);

    for (size_t i = 0; i < COUNT_OF(marked); i++)
        grad[marked[i]] = (uint16_t)encode(HALFSTEP_BF16, 2);
    assert_ok(halfstep_step(context, &job, &report));
    assert_relative(report.grad_norm, sqrt(24), 1e-6);
    for (size_t i = 0; i < COUNT_OF(marked); i++)
        assert_relative(decode(HALFSTEP_BF16, weight[marked[i]]), -1e-3, 0.01);
    uint64_t moved = 0;
    for (uint64_t i = 0; i < size; i++)
        moved += weight[i] != 0;
    assert_int_equal(moved, COUNT_OF(marked));

    for (int i = 0; i < 2; i++) {
        free(tensor.moments[i]);
        free(tensor.moment_scales[i]);
    }
    free(weight);
    free(grad);
}

static double scanned_norm(const void *grad, halfstep_type type, uint64_t size)
{
    halfstep_tensor tensor = {.size = size, .grad_type = type, .grad = grad};
    halfstep_group group = halfstep_group_of("adamw", &tensor, 1);
    halfstep_progress progress = {0};
    halfstep_job job = halfstep_job_of(&group, 1, &progress);
    halfstep_totals totals;
    assert_ok(halfstep_scan(context, &job, &totals));
    return sqrt(totals.sum_of_squares);
}

TEST(test_the_norm_of_2_to_the_24_equal_values_is_within_1e_6)
{
    float *grad = allocate_zeros(1 << 24, sizeof *grad);
    fill_value(grad, HALFSTEP_FP32, 1 << 24, 1e-3);
    assert_relative(scanned_norm(grad, HALFSTEP_FP32, 1 << 24), 4.096, 1e-6);
    free(grad);
}

TEST(test_the_norm_of_1e8_fp16_values_is_within_1e_6)
{
    enum { SIZE = 100000000, PERIOD = 100000 };
    uint64_t seed = 1;
    uint16_t *grad = allocate_zeros(SIZE, sizeof *grad);
    fill_random(grad, HALFSTEP_FP16, PERIOD, -4, 1, &seed);
    double sum = 0;
    for (size_t i = 0; i < PERIOD; i++)
        sum += pow(decode(HALFSTEP_FP16, grad[i]), 2);
    for (size_t i = PERIOD; i < SIZE; i++)
        grad[i] = grad[i - PERIOD];
    assert_relative(scanned_norm(grad, HALFSTEP_FP16, SIZE), sqrt(sum * SIZE / PERIOD), 1e-6);
    free(grad);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            test_the_first_boundary_and_last_of_2_to_the_31_plus_17_elements_are_stepped),
        cmocka_unit_test(test_the_norm_of_2_to_the_24_equal_values_is_within_1e_6),
        cmocka_unit_test(test_the_norm_of_1e8_fp16_values_is_within_1e_6),
    };
    return run_on_default_target(tests, COUNT_OF(tests));
}
