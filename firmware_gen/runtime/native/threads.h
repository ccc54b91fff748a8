/* Distributes each layer's kernel calls over THREAD_COUNT threads.
 *
 * The program is the array of all calls. In a threaded build, it starts with one entry for each input row, and then
 * lists the calls layer by layer. A job is one run of those calls by all threads. Worker threads block between jobs.
 * Between layers they spin at a barrier, because that wait lasts only microseconds. */
#include <pthread.h>
#include <sched.h>

#define SPINS_BEFORE_YIELD 2000

static pthread_mutex_t job_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_available = PTHREAD_COND_INITIALIZER;
static unsigned job_count, barrier_arrival_count, barrier_generation;
static const program_word *job_start;
/* Whether `observer`, the application's callback for each completed call, was set when the job started. Workers read
 * this copy, because the application may change `observer` while they are still leaving the last barrier. */
static int job_is_observed;
static intptr_t worker_count;

static void wait_at_barrier(void) {
    unsigned generation = __atomic_load_n(&barrier_generation, __ATOMIC_ACQUIRE);
    if (__atomic_add_fetch(&barrier_arrival_count, 1, __ATOMIC_ACQ_REL) == THREAD_COUNT) {
        __atomic_store_n(&barrier_arrival_count, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&barrier_generation, generation + 1, __ATOMIC_RELEASE);
    }
    for (unsigned spin_count = 0; __atomic_load_n(&barrier_generation, __ATOMIC_ACQUIRE) == generation; spin_count++)
        if (spin_count >= SPINS_BEFORE_YIELD) sched_yield();
}

/* Runs this thread's part of each layer, from `call` to the next input row, and returns the call at which it
 * stopped. A thread takes consecutive calls, so that it mostly reads data from its own cache. */
static const program_word *run_thread_calls(const program_word *call, intptr_t thread_index, int is_observed) {
    while (call != PROGRAM_END && GET_LAYER_INDEX(call) != INPUT_LAYER_INDEX) {
        const layer_entry *layer = &layers[GET_LAYER_INDEX(call)];
        intptr_t call_words = 1 + layer->argument_count, call_count = 1;
        while (call + call_count * call_words != PROGRAM_END &&
               GET_LAYER_INDEX(call + call_count * call_words) == GET_LAYER_INDEX(call))
            call_count++;
        intptr_t first = call_count * thread_index / THREAD_COUNT, end = call_count * (thread_index + 1) / THREAD_COUNT;
        if (layer->is_sequential) first = 0, end = thread_index ? 0 : call_count;
        for (intptr_t index = first; index < end; index++)
            layer->function(layer->parameters, GET_ARGUMENTS(call + index * call_words),
                            get_arena_pointer((program_word)(thread_index * SCRATCH_BYTES)));
        wait_at_barrier();
        if (is_observed) {
            for (intptr_t index = 0; !thread_index && observer && index < call_count; index++)
                report_completed_call(call + index * call_words);
            /* The next layer may overwrite the output that the observer is reading. */
            wait_at_barrier();
        }
        call += call_count * call_words;
    }
    return call;
}

static void *run_worker(void *thread_index) {
    for (unsigned completed_job_count = 0;; completed_job_count++) {
        pthread_mutex_lock(&job_mutex);
        while (job_count == completed_job_count) pthread_cond_wait(&job_available, &job_mutex);
        const program_word *start = job_start;
        const int is_observed = job_is_observed;
        pthread_mutex_unlock(&job_mutex);
        run_thread_calls(start, (intptr_t)thread_index, is_observed);
    }
    return NULL;
}

/* Runs calls until the next call of the input layer, or the end of the program. Returns 0, or -1 if a worker thread
 * cannot be created. */
static int run_until_input(void) {
    if (next_call == PROGRAM_END || GET_LAYER_INDEX(next_call) == INPUT_LAYER_INDEX) return 0;
    for (pthread_t thread; worker_count < THREAD_COUNT - 1; worker_count++)
        if (pthread_create(&thread, NULL, run_worker, (void *)(worker_count + 1))) return -1;
    pthread_mutex_lock(&job_mutex);
    job_start = next_call;
    job_is_observed = observer != NULL;
    job_count++;
    pthread_cond_broadcast(&job_available);
    pthread_mutex_unlock(&job_mutex);
    next_call = run_thread_calls(next_call, 0, job_is_observed);
    return 0;
}
