/* The same bits on every target, thread count, alignment and floating-point mode. */
#include "support/digests.h"
#include "support/harness.h"
#include "support/hostile_mode.h"
#include "support/scenario.h"

#include <inttypes.h>
#include <pthread.h>

static halfstep_status step_in_parts(halfstep_context *c, model *m)
{
    bool scans = !(m->job.flags & HALFSTEP_NO_FINITE_CHECK);
    halfstep_status status = halfstep_check(c, &m->job);
    if (status == HALFSTEP_OK && scans)
        status = halfstep_scan(c, &m->job, m->totals);
    if (status == HALFSTEP_OK)
        status = halfstep_decide(c, &m->job, scans ? m->totals : NULL, m->report);

    halfstep_job one_group = m->job;
    one_group.group_count = 1;
    for (size_t i = 0; status == HALFSTEP_OK && i < m->job.group_count; i++) {
        status = halfstep_update(c, &one_group, m->report);
        one_group.tensor_reports += one_group.groups++->tensor_count;
    }
    return status;
}

/* Compares a run with one on the portable target, with one thread and aligned buffers. */
static void assert_matches_portable(scenario s, int steps, halfstep_context *tested,
                                    digest_stepper *step)
{
    halfstep_context *portable = create_context("portable", 1);
    model *expected = scenario_create(s);
    s.misalignment = s.seed;
    model *actual = scenario_create(s);
    for (int i = 0; i < steps; i++) {
        scenario_fill_gradients(expected, s, i);
        scenario_fill_gradients(actual, s, i);
        require(step_on_host(portable, expected) == HALFSTEP_OK, "%s", halfstep_message(portable));
        require(step(tested, actual) == HALFSTEP_OK, "%s", halfstep_message(tested));
        require(model_digest(actual) == model_digest(expected),
                "seed %d differs after step %d; norms %a and %a; %s", (int)s.seed, i,
                actual->report->grad_norm, expected->report->grad_norm,
                model_difference(actual, expected));
        assert_true(model_guards_intact(actual));
    }
    model_destroy(actual);
    model_destroy(expected);
    halfstep_destroy(portable);
}

TEST(test_the_committed_digests_are_reproduced)
{
    for (size_t i = 0; i < digest_case_count(); i++) {
        uint64_t digest = run_digest_case(i, context, step_on_host);
        require(digest == committed_digest(i),
                "%s gives %#" PRIx64 ". If every target is meant to change, run `make digests`.",
                digest_case_name(i), digest);
    }
}

TEST(test_random_jobs_at_any_alignment_match_portable)
{
    for (uint64_t seed = 1; seed <= 200; seed++)
        assert_matches_portable((scenario){seed, 300, 0, seed % 2}, 3, context, step_on_host);
}

TEST(test_scan_decide_and_update_apart_match_one_step)
{
    for (uint64_t seed = 301; seed <= 330; seed++)
        assert_matches_portable((scenario){seed, 200, 0, seed % 2}, 3, context, step_in_parts);
}

TEST(test_any_number_of_threads_matches_one)
{
    static const int64_t counts[] = {1, 2, 3, 8};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        halfstep_context *threaded = create_context(halfstep_target(context), counts[i]);
        assert_matches_portable((scenario){400 + i, SHARED_SIZE, 0, i == 2}, 1, threaded,
                                step_on_host);
        halfstep_destroy(threaded);
    }
}

typedef struct borrowed_thread {
    pthread_t id;
    void (*work)(void *);
    void *argument;
    bool mode_kept;
} borrowed_thread;

static void *work_in_hostile_mode(void *argument)
{
    borrowed_thread *thread = argument;
    set_hostile_mode();
    uint32_t mode = probe_mode();
    thread->work(thread->argument);
    thread->mode_kept = probe_mode() == mode;
    return NULL;
}

static void run_on_three_threads(void *calls, void (*work)(void *), void *argument)
{
    borrowed_thread threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        threads[i] = (borrowed_thread){.work = work, .argument = argument};
        assert_int_equal(pthread_create(&threads[i].id, NULL, work_in_hostile_mode, &threads[i]),
                         0);
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i].id, NULL);
        assert_true(threads[i].mode_kept);
    }
    ++*(int *)calls;
}

TEST(test_an_executors_threads_match_the_pool_and_keep_their_own_mode)
{
    int calls = 0;
    halfstep_options options = halfstep_options_defaults();
    options.target = halfstep_target(context);
    options.executor = run_on_three_threads;
    options.executor_user = &calls;
    halfstep_context *borrowing;
    assert_ok(halfstep_create(&options, &borrowing, NULL));
    assert_int_equal(halfstep_threads(borrowing), 0);
    for (uint64_t seed = 500; seed < 502; seed++)
        assert_matches_portable((scenario){seed, SHARED_SIZE, 0, false}, 1, borrowing,
                                step_on_host);
    assert_true(calls > 0);
    halfstep_destroy(borrowing);
}

static halfstep_status step_in_hostile_mode(halfstep_context *c, model *m)
{
    uint32_t usual = probe_mode();
    set_hostile_mode();
    uint32_t hostile = probe_mode();
    halfstep_status status = m->job.seed % 2 ? step_on_host(c, m) : step_in_parts(c, m);
    uint32_t after = probe_mode();
    fesetenv(FE_DFL_ENV);
    assert_int_not_equal(hostile, usual);
    assert_int_equal(after, hostile);
    return status;
}

TEST(test_the_callers_floating_point_mode_neither_matters_nor_changes)
{
    for (uint64_t seed = 600; seed < 660; seed++)
        assert_matches_portable((scenario){seed, 100, 0, seed % 4}, 3, context,
                                step_in_hostile_mode);

    /* New threads inherit their creator's mode. */
    set_hostile_mode();
    halfstep_context *threaded = create_context(halfstep_target(context), 3);
    fesetenv(FE_DFL_ENV);
    assert_matches_portable((scenario){500, SHARED_SIZE, 0, false}, 1, threaded,
                            step_in_hostile_mode);
    halfstep_destroy(threaded);
}

static halfstep_status write_cast_and_read(halfstep_context *c, model *m)
{
    halfstep_status status = HALFSTEP_OK;
    uint64_t seed = 1;
    for (halfstep_tensor *t = m->tensors; t < m->tensors + m->tensor_count; t++) {
        float values[200];
        fill_random(values, HALFSTEP_FP32, t->size, -149, t->noise_id % 2 ? -110 : 20, &seed);
        status |= halfstep_write(c, t, HALFSTEP_WEIGHT, values);
        status |= halfstep_write(c, t, HALFSTEP_FIRST_MOMENT, values);
        status |= halfstep_read(c, t, HALFSTEP_FIRST_MOMENT, values);
        status |= halfstep_cast(c, gradient_of(t), t->grad_type, values, HALFSTEP_FP32, t->size);
    }
    return status;
}

TEST(test_writing_reading_and_casting_match_portable_in_any_mode)
{
    model *models[2];
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        models[i] = model_create(ALL_FORMATS);
        model_add_group(models[i], "lion");
        for (size_t f = 0; f < ALL_FORMATS; f++)
            model_add_tensor(models[i], format_at(f), 200 - f);
    }
    halfstep_context *portable = create_context("portable", 1);
    assert_int_equal(write_cast_and_read(portable, models[0]), HALFSTEP_OK);
    set_hostile_mode();
    halfstep_status status = write_cast_and_read(context, models[1]);
    fesetenv(FE_DFL_ENV);
    assert_int_equal(status, HALFSTEP_OK);
    assert_string_equal(model_difference(models[0], models[1]), "");
    halfstep_destroy(portable);
    model_destroy(models[0]);
    model_destroy(models[1]);
}

/* Saving is copying the caller's bytes: the context holds nothing that a run depends on. */
static halfstep_status step_in_a_new_context(halfstep_context *c, model *m)
{
    halfstep_context *fresh = create_context(halfstep_target(c), 1);
    void *moved = copy_of_memory(m);
    model_point_at(m, moved);
    halfstep_status status = step_on_host(fresh, m);
    memcpy(m->memory, moved, m->bytes);
    model_point_at(m, m->memory);
    free(moved);
    halfstep_destroy(fresh);
    return status;
}

TEST(test_saving_and_resuming_at_every_step_changes_no_bit)
{
    for (uint64_t seed = 700; seed < 710; seed++)
        assert_matches_portable((scenario){seed, 100, 0, false}, 20, context,
                                step_in_a_new_context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_committed_digests_are_reproduced),
        cmocka_unit_test(test_random_jobs_at_any_alignment_match_portable),
        cmocka_unit_test(test_scan_decide_and_update_apart_match_one_step),
        cmocka_unit_test(test_any_number_of_threads_matches_one),
        cmocka_unit_test(test_an_executors_threads_match_the_pool_and_keep_their_own_mode),
        cmocka_unit_test(test_the_callers_floating_point_mode_neither_matters_nor_changes),
        cmocka_unit_test(test_writing_reading_and_casting_match_portable_in_any_mode),
        cmocka_unit_test(test_saving_and_resuming_at_every_step_changes_no_bit),
    };
    return run_on_every_target(tests, COUNT_OF(tests));
}
