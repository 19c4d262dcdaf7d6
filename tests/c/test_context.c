/* Choosing a target, and the thread pool. */
#include "../../src/cpu/pool.h"
#include "support/harness.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = SHARED_SIZE };

static void assert_not_created(halfstep_options options, halfstep_status status, const char *what)
{
    halfstep_context *created = context;
    char message[HALFSTEP_MESSAGE_SIZE] = "";
    assert_int_equal(halfstep_create(&options, &created, message), status);
    assert_null(created);
    assert_contains(message, what);
    assert_int_equal(halfstep_create(&options, &created, NULL), status);
}

TEST(test_the_usable_targets_are_all_that_the_processor_has_fastest_first)
{
    const char *expected[4] = {0};
    size_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        expected[count++] = "avx512";
    if (__builtin_cpu_supports("avx2"))
        expected[count++] = "avx2";
#elif defined(__aarch64__)
    expected[count++] = "neon";
#endif
    expected[count++] = "portable";
    for (size_t i = 0; i < count; i++) {
        assert_non_null(halfstep_usable_target(i));
        assert_string_equal(halfstep_usable_target(i), expected[i]);
    }
    assert_null(halfstep_usable_target(count));
    assert_string_equal(halfstep_version(), HALFSTEP_VERSION);
}

static void assert_chooses(const char *option, const char *expected)
{
    halfstep_context *created = create_context(option, 1);
    assert_string_equal(halfstep_target(created), expected);
    halfstep_destroy(created);
}

TEST(test_the_option_then_the_environment_then_speed_choose_the_target)
{
    const char *fastest = halfstep_usable_target(0);
    setenv("HALFSTEP_TARGET", "portable", 1);
    assert_chooses(NULL, "portable");
    assert_chooses(fastest, fastest);
    setenv("HALFSTEP_TARGET", "sse9", 1);
    assert_not_created(halfstep_options_defaults(), HALFSTEP_UNAVAILABLE, "sse9");
    setenv("HALFSTEP_TARGET", "", 1);
    assert_chooses(NULL, fastest);
    unsetenv("HALFSTEP_TARGET");
    assert_chooses(NULL, fastest);
}

TEST(test_bad_options_are_refused_with_a_reason)
{
    halfstep_options options = halfstep_options_defaults();
    options.target = strcmp(halfstep_usable_target(0), "neon") ? "neon" : "avx2";
    assert_not_created(options, HALFSTEP_UNAVAILABLE, "portable");
    options = halfstep_options_defaults();
    options.threads = -1;
    assert_not_created(options, HALFSTEP_INVALID, "threads");
    options.threads = 1025;
    assert_not_created(options, HALFSTEP_INVALID, "1024");
    options = halfstep_options_defaults();
    options.device = (halfstep_device)2;
    assert_not_created(options, HALFSTEP_INVALID, "device");
    options.device = HALFSTEP_CUDA;
    options.cuda_plugin = "/nonexistent/plugin.so";
    assert_not_created(options, HALFSTEP_UNAVAILABLE, "plugin.so");
    options.device_index = -1;
    assert_not_created(options, HALFSTEP_INVALID, "device_index");
    assert_not_created((halfstep_options){0}, HALFSTEP_INVALID, "size");
    halfstep_destroy(NULL);
}

TEST(test_larger_options_work_while_their_new_fields_are_zero)
{
    struct {
        halfstep_options known;
        uint64_t added;
    } options = {halfstep_options_defaults(), 0};
    options.known.struct_size = sizeof options;
    options.known.threads = 3;
    halfstep_context *created;
    assert_ok(halfstep_create(&options.known, &created, NULL));
    assert_int_equal(halfstep_threads(created), 3);
    halfstep_destroy(created);
    options.added = 1;
    assert_int_equal(halfstep_create(&options.known, &created, NULL), HALFSTEP_INVALID);
}

static int default_threads(void)
{
    halfstep_context *created;
    assert_ok(halfstep_create(NULL, &created, NULL));
    int threads = halfstep_threads(created);
    halfstep_destroy(created);
    return threads;
}

TEST(test_the_pool_has_one_thread_for_each_cpu_of_the_affinity)
{
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_int_equal(default_threads(), CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int pinned = default_threads();
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(pinned, 1);
}

static bool second_step_is_right(halfstep_context *c, model *m)
{
    const float *weights = m->tensors->weight;
    return halfstep_step(c, &m->job, m->report) == HALFSTEP_OK && fabs(weights[0] - 0.998) < 1e-6 &&
           memcmp(weights, weights + 1, (SIZE - 1) * sizeof *weights) == 0;
}

TEST(test_a_context_works_and_can_be_destroyed_on_both_sides_of_a_fork)
{
    /* Neither ThreadSanitizer nor qemu-user lets the child of a threaded process start threads. */
#ifdef NO_THREADS_AFTER_FORK
    skip();
#endif
    model *m = uniform_model(PLAIN_FP32, SIZE, 1, 1);
    apply_steps(m, 1);
    for (int steps_in_child = 0; steps_in_child < 2; steps_in_child++) {
        pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0) {
            alarm(60);
            bool right = !steps_in_child || second_step_is_right(context, m);
            halfstep_destroy(context);
            _exit(right ? 0 : 1);
        }
        int status = -1;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    assert_true(second_step_is_right(context, m));
    model_destroy(m);
}

static void *step_twice_in_own_context(void *m)
{
    halfstep_context *own = create_context(NULL, 3);
    halfstep_step(own, &((model *)m)->job, ((model *)m)->report);
    bool right = second_step_is_right(own, m);
    halfstep_destroy(own);
    return right ? m : NULL;
}

TEST(test_separate_contexts_step_at_the_same_time)
{
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, step_twice_in_own_context,
                                        uniform_model(PLAIN_FP32, SIZE, 1, 1)),
                         0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *m = NULL;
        pthread_join(threads[i], &m);
        require(m, "thread %d got wrong weights", (int)i);
        model_destroy(m);
    }
}

static bool blocks_interrupts(void)
{
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    return sigismember(&blocked, SIGINT);
}

typedef struct slow_work {
    pthread_t caller;
    atomic_bool begun, finished, worker_blocks;
} slow_work;

/* The caller leaves as soon as the worker has begun. */
static void work_slowly(void *argument)
{
    slow_work *work = argument;
    if (pthread_equal(pthread_self(), work->caller)) {
        while (!work->begun)
            sched_yield();
        return;
    }
    work->worker_blocks = blocks_interrupts();
    work->begun = true;
    usleep(50000);
    work->finished = true;
}

/* No step is slow enough to show this, so it reaches inside. */
TEST(test_the_pool_waits_for_its_workers_masks_their_signals_and_restarts_after_a_fork)
{
    pool *workers;
    char message[HALFSTEP_MESSAGE_SIZE];
    slow_work work = {.caller = pthread_self()};
    assert_ok(halfstep_pool_create(2, &workers, message));
    halfstep_pool_run(workers, work_slowly, &work);
    assert_true(work.finished && work.worker_blocks);
    assert_false(blocks_interrupts());
#ifndef NO_THREADS_AFTER_FORK
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        work.begun = work.finished = false;
        halfstep_pool_run(workers, work_slowly, &work);
        _exit(!work.finished);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
#endif
    halfstep_pool_destroy(workers);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_usable_targets_are_all_that_the_processor_has_fastest_first),
        cmocka_unit_test(test_the_option_then_the_environment_then_speed_choose_the_target),
        cmocka_unit_test(test_bad_options_are_refused_with_a_reason),
        cmocka_unit_test(test_larger_options_work_while_their_new_fields_are_zero),
        cmocka_unit_test(test_the_pool_has_one_thread_for_each_cpu_of_the_affinity),
        cmocka_unit_test(test_a_context_works_and_can_be_destroyed_on_both_sides_of_a_fork),
        cmocka_unit_test(test_separate_contexts_step_at_the_same_time),
        cmocka_unit_test(
            test_the_pool_waits_for_its_workers_masks_their_signals_and_restarts_after_a_fork),
    };
    return run_on_default_target(tests, COUNT_OF(tests));
}
