/* `penstock serve` with a back end that says what a test tells it to. serving.py drives it.
 *
 * Usage: scripted_server SCRIPT [FLAGS]. SCRIPT is a JSON file, read again whenever it is replaced:
 *
 *     replies    lists of token ids; choice i of a request follows list i, counted round
 *     repeats    a reply starts again instead of ending
 *     fallbacks  ids, best first, for when the reply is over or a mask or a bias forbids its token
 *     markers    ids, drawn out of turn only where a mask leaves nothing else, and then the last
 *                that is allowed. The reply goes on after that marker's next place.
 *     step_ms, fails, stalls   what each step does
 *     after      so many steps still end before a stall
 *
 * A request keeps the replies that it started with. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backends/sampler.h"
#include "base/json.h"
#include "cli/flags.h"
#include "engine/engine.h"
#include "server/server.h"

enum { N_REMEMBERED = 4096, SCRIPTED_LOGIT = 60, FALLBACK_LOGIT = 30, STALL_POLL_US = 10000 };

static const char *script_path;

typedef struct {
    ps_request_id id;
    int32_t n_prompt;
    json_object *script;
} request_record;

/* All that it takes to draw one output again. */
typedef struct {
    ps_span span;
    int32_t index;       /* within the span */
    int32_t first_token; /* the span's, also when that was on the device */
} output_record;

typedef struct {
    ps_backend base;
    json_object *script;
    struct stat script_file;
    int64_t n_collected_before_script;
    request_record requests[N_REMEMBERED]; /* by id, counted round */

    int32_t vocab_size;
    ps_arena memory;
    float *logits;
    void *scratch;
    int32_t *last_sampled;  /* of each slot */
    output_record *records; /* of the latest step */
    ps_sampled *outputs[PS_MAX_STEPS_IN_FLIGHT];
    int32_t n_outputs[PS_MAX_STEPS_IN_FLIGHT];
    int64_t n_submitted, n_collected;
} scripted_backend;

static ps_status refresh_script(scripted_backend *backend, ps_error *error)
{
    struct stat file = {0};
    if (stat(script_path, &file) == 0 && file.st_ino == backend->script_file.st_ino &&
        !memcmp(&file.st_mtim, &backend->script_file.st_mtim, sizeof file.st_mtim))
        return PS_OK;
    backend->script_file = file;
    backend->n_collected_before_script = backend->n_collected;
    json_object_put(backend->script);
    backend->script = NULL;
    return ps_json_read_file(script_path, &backend->script, error);
}

static bool is_set(const json_object *script, const char *key)
{
    return json_object_get_boolean(ps_json_get(script, key));
}

static int32_t id_at(const json_object *ids, size_t index)
{
    return json_object_get_int(json_object_array_get_idx(ids, index));
}

/* The first place of `id` from `start` on, or the list's length. */
static size_t find_id(const json_object *ids, size_t start, int32_t id)
{
    while (start < ps_json_length(ids) && id_at(ids, start) != id)
        start++;
    return start;
}

/* The token that should follow the span's, or -1 when the reply is over. */
static int32_t scripted_token(const request_record *request, const ps_span *span,
                              const int32_t *tokens)
{
    const json_object *replies = ps_json_get(request->script, "replies");
    const json_object *markers = ps_json_get(request->script, "markers");
    const json_object *reply =
        json_object_array_get_idx(replies, span->sampling.choice % ps_json_length(replies));
    const size_t length = ps_json_length(reply);
    const int32_t first = span->first_position, end = first + span->n_rows;
    if (is_set(request->script, "repeats"))
        return id_at(reply, (end - request->n_prompt) % length);
    size_t next = 0;
    for (int32_t position = request->n_prompt; position < end && next < length; position++) {
        const int32_t token =
            position < first ? span->draw.history[position] : tokens[position - first];
        const size_t place = find_id(reply, next, token);
        if (place == next ||
            (place < length && find_id(markers, 0, token) < ps_json_length(markers)))
            next = place + 1;
    }
    return next < length ? id_at(reply, next) : -1;
}

static const request_record *remember(scripted_backend *backend, const ps_span *span)
{
    request_record *request = &backend->requests[span->draw.request % N_REMEMBERED];
    if (request->id != span->draw.request) {
        json_object_put(request->script);
        *request = (request_record){span->draw.request, span->first_position + span->n_rows,
                                    json_object_get(backend->script)};
    }
    return request;
}

static void sample(scripted_backend *backend, const output_record *record, ps_sampled *output)
{
    const ps_span *span = &record->span;
    const int32_t *tokens = span->n_rows == 1 ? &record->first_token : span->tokens;
    const json_object *fallbacks = ps_json_get(backend->script, "fallbacks");
    memset(backend->logits, 0, backend->vocab_size * sizeof *backend->logits);
    const json_object *markers = ps_json_get(backend->script, "markers");
    for (size_t i = 0; i < ps_json_length(markers); i++)
        backend->logits[id_at(markers, i)] = -FALLBACK_LOGIT * (float)(ps_json_length(markers) - i);
    for (size_t i = 0; i < ps_json_length(fallbacks); i++)
        backend->logits[id_at(fallbacks, i)] = FALLBACK_LOGIT / (float)(i + 1);
    const int32_t token =
        span->draw.targets ? -1 : scripted_token(remember(backend, span), span, tokens);
    if (token >= 0)
        backend->logits[token] = SCRIPTED_LOGIT;
    ps_span resolved = *span;
    resolved.tokens = tokens;
    ps_sample_output(backend->logits, backend->vocab_size, &resolved, record->index, NULL,
                     backend->scratch, output);
    backend->last_sampled[span->slot] = output->token;
}

static ps_status submit(ps_backend *base, const ps_step *step, ps_error *error)
{
    scripted_backend *backend = (scripted_backend *)base;
    PS_TRY(refresh_script(backend, error));
    const int turn = backend->n_submitted++ % PS_MAX_STEPS_IN_FLIGHT;
    int32_t n_outputs = 0;
    for (const ps_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        const bool is_on_device = span->tokens[0] == PS_TOKEN_DRAWN;
        const int32_t token = is_on_device ? backend->last_sampled[span->slot] : span->tokens[0];
        for (int32_t i = 0; i < span->n_outputs; i++, n_outputs++) {
            backend->records[n_outputs] = (output_record){*span, i, token};
            sample(backend, &backend->records[n_outputs], &backend->outputs[turn][n_outputs]);
        }
    }
    backend->n_outputs[turn] = n_outputs;
    return PS_OK;
}

/* An output that gets a mask still has its sequence, so what its span points to is there. */
static ps_status draw(ps_backend *base, const ps_token_set *const *masks, ps_error *error)
{
    (void)error;
    scripted_backend *backend = (scripted_backend *)base;
    const int turn = (backend->n_submitted - 1) % PS_MAX_STEPS_IN_FLIGHT;
    for (int32_t i = 0; i < backend->n_outputs[turn]; i++) {
        backend->records[i].span.draw.mask = masks[i];
        if (masks[i])
            sample(backend, &backend->records[i], &backend->outputs[turn][i]);
    }
    return PS_OK;
}

static bool is_stalled(const scripted_backend *backend)
{
    const int64_t n_steps = backend->n_collected - backend->n_collected_before_script;
    return is_set(backend->script, "stalls") &&
           n_steps >= json_object_get_int(ps_json_get(backend->script, "after"));
}

static ps_status collect(ps_backend *base, ps_sampled *sampled, ps_error *error)
{
    scripted_backend *backend = (scripted_backend *)base;
    const int step_ms = json_object_get_int(ps_json_get(backend->script, "step_ms"));
    if (step_ms > 0)
        usleep(step_ms * 1000);
    while (is_stalled(backend)) {
        usleep(STALL_POLL_US);
        PS_TRY(refresh_script(backend, error));
    }
    if (is_set(backend->script, "fails"))
        return PS_FAIL(error, PS_ERROR_DEVICE, "the scripted device has failed");
    const int turn = backend->n_collected++ % PS_MAX_STEPS_IN_FLIGHT;
    memcpy(sampled, backend->outputs[turn], backend->n_outputs[turn] * sizeof *sampled);
    return PS_OK;
}

static ps_status load(ps_backend *base, const ps_plan *plan, const ps_limits *limits,
                      ps_error *error)
{
    scripted_backend *backend = (scripted_backend *)base;
    ps_arena *memory = &backend->memory;
    backend->vocab_size = plan->vocab_size;
    backend->logits = ps_arena_alloc(memory, plan->vocab_size, sizeof(float));
    backend->scratch = ps_arena_alloc(memory, ps_sample_scratch_bytes(plan->vocab_size), 1);
    backend->last_sampled = ps_arena_alloc(memory, limits->max_sequences, sizeof(int32_t));
    backend->records = ps_arena_alloc(memory, limits->max_outputs, sizeof(output_record));
    for (int i = 0; i < PS_MAX_STEPS_IN_FLIGHT; i++)
        backend->outputs[i] = ps_arena_alloc(memory, limits->max_outputs, sizeof(ps_sampled));
    return refresh_script(backend, error);
}

static size_t free_bytes(const ps_backend *base)
{
    (void)base;
    return SIZE_MAX;
}

static ps_footprint footprint(const ps_backend *base, const ps_plan *plan, const ps_limits *limits)
{
    (void)base;
    (void)plan;
    return (ps_footprint){.cache = (size_t)limits->n_pages};
}

static void destroy(ps_backend *base)
{
    scripted_backend *backend = (scripted_backend *)base;
    for (int i = 0; i < N_REMEMBERED; i++)
        json_object_put(backend->requests[i].script);
    json_object_put(backend->script);
    ps_arena_free(&backend->memory);
    free(backend);
}

/* Like a GPU, it has two steps in flight. */
static ps_status create_engine(const ps_settings *settings, ps_engine **engine, ps_error *error)
{
    static const ps_backend_ops ops = {.destroy = destroy,
                                       .free_bytes = free_bytes,
                                       .footprint = footprint,
                                       .load = load,
                                       .submit = submit,
                                       .draw = draw,
                                       .collect = collect};
    scripted_backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return PS_FAIL_MEMORY(error);
    backend->base = (ps_backend){.ops = &ops,
                                 .description = "scripted",
                                 .steps_in_flight = PS_MAX_STEPS_IN_FLIGHT,
                                 .step_rows = 256,
                                 .kinds_agree = true};
    PS_TRY(ps_engine_open(settings, &backend->base, engine, error));
    const ps_status status = ps_engine_load(*engine, settings, error);
    if (status != PS_OK) {
        ps_engine_destroy(*engine);
        *engine = NULL;
    }
    return status;
}

static void print_notice(void *user, const char *line)
{
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static ps_status serve(char **flags, ps_settings *settings, ps_error *error)
{
    static const ps_command command = {
        .name = "serve", .usage = "-m MODEL [FLAGS]", .is_server = true};
    bool wants_help = false;
    ps_settings_set_log(settings, print_notice, NULL);
    PS_TRY(ps_flags_read(&command, flags, settings, &wants_help, error));
    return ps_server_run(settings, create_engine, error);
}

int main(int argc, char **argv)
{
    ps_error error = {.message = "usage: scripted_server SCRIPT [FLAGS]"};
    ps_settings *settings = ps_settings_create();
    signal(SIGPIPE, SIG_IGN);
    script_path = argv[1];
    const bool failed = argc < 2 || !settings || serve(argv + 2, settings, &error) != PS_OK;
    ps_settings_destroy(settings);
    if (failed)
        fprintf(stderr, "penstock: %s\n", error.message);
    return failed;
}
