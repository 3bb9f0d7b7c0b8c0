/* A program that knows only penstock.h, which python/test_c_api.py builds with several versions
 * of that header. It names only fields that all of them have.
 *
 * user turns MODEL...     loads all models, and steps them in turn
 * user threads MODEL...   loads, runs and destroys each model in a thread of its own
 * user embed MODEL
 *
 * It prints a line of numbers for each model and text: the reply's ids, or the vector. */
#include <penstock.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N_TEXTS = 3, N_TOKENS = 24, N_DIMENSIONS = 8, MAX_MODELS = 4 };

static const char *const texts[N_TEXTS] = {"One", "Two, two", "Three, three, three"};

typedef struct {
    int32_t ids[N_TOKENS];
    size_t count;
} reply;

typedef struct {
    const char *model;
    ps_engine *engine;
    reply replies[N_TEXTS];
    ps_error error;
} job;

static pthread_barrier_t all_threads;

static void check(const job *self, ps_status status)
{
    if (status == PS_OK)
        return;
    fprintf(stderr, "%s\n", self->error.message);
    _Exit(1);
}

static void load(job *self, bool embeds)
{
    const char *const pairs[][2] = {{"model", self->model},
                                    {"parallel", "4"},
                                    {"threads", "2"},
                                    {"ctx-size", "256"},
                                    {"seed", "7"}};
    ps_settings *settings = ps_settings_create();
    check(self, ps_settings_read_environment(settings, &self->error));
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
        check(self, ps_settings_set(settings, pairs[i][0], pairs[i][1], &self->error));
    if (embeds)
        check(self, ps_settings_set(settings, "pooling", "mean", &self->error));
    check(self, ps_engine_create(settings, &self->engine, &self->error));
    ps_settings_destroy(settings);
}

static void submit(job *self)
{
    for (size_t i = 0; i < N_TEXTS; i++) {
        ps_request request = ps_engine_default_request(self->engine);
        int32_t *prompt;
        check(self, ps_engine_encode(self->engine, texts[i], strlen(texts[i]), &prompt,
                                     &request.n_prompt, &self->error));
        request.prompt = prompt;
        request.max_tokens = N_TOKENS;
        request.ignore_eos = true;
        request.user = &self->replies[i];
        request.sampling.temperature = 1.5f;
        check(self, ps_engine_submit(self->engine, &request, &(ps_request_id){0}, &self->error));
        free(prompt);
    }
}

/* False once there is nothing left to do. */
static bool step(job *self)
{
    const ps_event *events;
    size_t n_events;
    check(self, ps_engine_step(self->engine, &events, &n_events, &self->error));
    for (size_t i = 0; i < n_events; i++) {
        reply *own = events[i].user;
        own->ids[own->count++] = events[i].token;
    }
    return ps_engine_busy(self->engine);
}

static void run_in_turns(job *jobs, int n_jobs)
{
    for (int i = 0; i < n_jobs; i++) {
        load(&jobs[i], false);
        submit(&jobs[i]);
    }
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        for (int i = 0; i < n_jobs; i++)
            is_busy |= step(&jobs[i]);
    }
    for (int i = 0; i < n_jobs; i++)
        ps_engine_destroy(jobs[i].engine);
}

/* The threads start loading together, and each step too, so that they overlap. */
static void *run_thread(void *argument)
{
    job *self = argument;
    pthread_barrier_wait(&all_threads);
    load(self, false);
    submit(self);
    for (int i = 0; i < N_TOKENS; i++) {
        pthread_barrier_wait(&all_threads);
        step(self);
    }
    while (step(self))
        continue;
    ps_engine_destroy(self->engine);
    return NULL;
}

static void run_in_threads(job *jobs, int n_jobs)
{
    pthread_t threads[MAX_MODELS];
    pthread_barrier_init(&all_threads, NULL, n_jobs);
    for (int i = 0; i < n_jobs; i++)
        pthread_create(&threads[i], NULL, run_thread, &jobs[i]);
    for (int i = 0; i < n_jobs; i++)
        pthread_join(threads[i], NULL);
}

static int embed(job *self)
{
    const ps_input_options options = {.prompt = "Find: "};
    ps_input inputs[N_TEXTS];
    float vectors[N_TEXTS][N_DIMENSIONS];
    load(self, true);
    for (size_t i = 0; i < N_TEXTS; i++)
        check(self, ps_engine_encode_input(self->engine, texts[i], strlen(texts[i]), &options,
                                           &inputs[i], &self->error));
    check(self, ps_engine_embed(self->engine, inputs, N_TEXTS, N_DIMENSIONS, true, vectors[0],
                                &self->error));
    for (size_t i = 0; i < N_TEXTS; i++) {
        for (size_t j = 0; j < N_DIMENSIONS; j++)
            printf("%.9g ", vectors[i][j]);
        putchar('\n');
        free(inputs[i].ids);
    }
    ps_engine_destroy(self->engine);
    return 0;
}

int main(int argc, char **argv)
{
    job jobs[MAX_MODELS] = {0};
    const int n_jobs = argc - 2;
    if (n_jobs < 1 || n_jobs > MAX_MODELS)
        return 2;
    for (int i = 0; i < n_jobs; i++)
        jobs[i].model = argv[i + 2];
    if (strcmp(argv[1], "embed") == 0)
        return embed(&jobs[0]);

    (strcmp(argv[1], "threads") == 0 ? run_in_threads : run_in_turns)(jobs, n_jobs);
    for (int i = 0; i < n_jobs; i++)
        for (const reply *own = jobs[i].replies; own < jobs[i].replies + N_TEXTS; own++) {
            for (size_t j = 0; j < own->count; j++)
                printf("%d ", own->ids[j]);
            putchar('\n');
        }
    return 0;
}
