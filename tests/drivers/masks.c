/* Runs matchers for test_grammar.py and bench/masks.py. Each line of input is a JSON request, and
 * gets one line of JSON in reply, which is {"error": MESSAGE} on a failure. N names one of a few
 * matchers. Times are this thread's CPU time in microseconds.
 *
 *   {"load": FOLDER, "vocab_size": V, "ends": IDS}                  the time for ps_grammars_create
 *   {"matcher": N, "gbnf": HEX, "start": RULE, "starts_text": B}    the time for ps_matcher_create
 *   {"matcher": N, "accept": IDS}                                   the mask after them, as hex
 *   {"matcher": N, "follow": IDS}                                   each one's time, mask included
 *   {"race": IDS, "gbnf": HEX, "start": RULE}                       4 threads' masks after them
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/json.h"
#include "text/grammar.h"

typedef struct {
    ps_tokenizer *tokenizer;
    ps_grammars *grammars;
    ps_matcher *matchers[4];
    ps_token_set *allowed;
    size_t mask_bytes;
} driver;

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int32_t id_at(const json_object *ids, size_t index)
{
    return json_object_get_int(json_object_array_get_idx(ids, index));
}

static void unload(driver *d)
{
    for (size_t i = 0; i < PS_COUNT(d->matchers); i++)
        ps_matcher_destroy(d->matchers[i]);
    ps_grammars_destroy(d->grammars);
    ps_tokenizer_destroy(d->tokenizer);
    free(d->allowed);
    *d = (driver){0};
}

static ps_status load(driver *d, const json_object *request, ps_buffer *reply, ps_error *error)
{
    unload(d);
    const int32_t vocab_size = json_object_get_int(ps_json_get(request, "vocab_size"));
    int32_t ends[8];
    const size_t n_ends = PS_MIN(ps_json_length(ps_json_get(request, "ends")), PS_COUNT(ends));
    for (size_t i = 0; i < n_ends; i++)
        ends[i] = id_at(ps_json_get(request, "ends"), i);
    d->mask_bytes = PS_CEIL_DIV(vocab_size, 32) * sizeof *d->allowed;
    if (!(d->allowed = malloc(d->mask_bytes)))
        return PS_FAIL_MEMORY(error);
    PS_TRY(ps_tokenizer_load(ps_json_get_string(request, "load"), &d->tokenizer, error));
    const double start = microseconds();
    PS_TRY(ps_grammars_create(d->tokenizer, vocab_size, ends, n_ends, &d->grammars, error));
    ps_buffer_printf(reply, "%.1f", microseconds() - start);
    return PS_OK;
}

static ps_status create(driver *d, ps_matcher **matcher, const json_object *request,
                        ps_buffer *reply, ps_error *error)
{
    const char *hex = ps_json_get_string(request, "gbnf");
    const size_t size = strlen(hex) / 2;
    char *text = malloc(PS_MAX(size, 1)); /* no terminator, so that the sanitizers see overreads */
    if (!text)
        return PS_FAIL_MEMORY(error);
    for (size_t i = 0; i < size; i++)
        text[i] = (char)strtol((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    ps_matcher_destroy(*matcher);
    const bool starts_text = json_object_get_boolean(ps_json_get(request, "starts_text"));
    const double start = microseconds();
    const ps_status status = ps_matcher_create(
        d->grammars, text, size, ps_json_get_string(request, "start"), starts_text, matcher, error);
    ps_buffer_printf(reply, "%.1f", microseconds() - start);
    free(text);
    return status;
}

static ps_status accept(driver *d, ps_matcher *matcher, const json_object *ids, ps_buffer *reply,
                        ps_error *error)
{
    for (size_t i = 0; i < ps_json_length(ids); i++)
        PS_TRY(ps_matcher_accept(matcher, id_at(ids, i), error));
    memset(d->allowed, 0, d->mask_bytes);
    PS_TRY(ps_matcher_allow(matcher, d->allowed, error));
    ps_buffer_append_text(reply, "\"");
    for (size_t i = d->mask_bytes / sizeof *d->allowed; i--;)
        ps_buffer_printf(reply, "%08x", d->allowed[i]);
    ps_buffer_append_text(reply, "\"");
    return PS_OK;
}

static ps_status follow(driver *d, ps_matcher *matcher, const json_object *ids, ps_buffer *reply,
                        ps_error *error)
{
    ps_buffer_append_text(reply, "[");
    for (size_t i = 0; i < ps_json_length(ids); i++) {
        const int32_t id = id_at(ids, i);
        memset(d->allowed, 0, d->mask_bytes);
        const double start = microseconds();
        PS_TRY(ps_matcher_allow(matcher, d->allowed, error));
        PS_TRY(ps_matcher_accept(matcher, id, error));
        ps_buffer_printf(reply, "%s%.1f", i ? "," : "", microseconds() - start);
        if (!(d->allowed[id / 32] >> id % 32 & 1))
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "token %d is accepted but masked", id);
    }
    ps_buffer_append_text(reply, "]");
    return PS_OK;
}

typedef struct {
    pthread_t thread;
    driver driver; /* with a mask of its own */
    const json_object *request;
    ps_buffer reply;
    ps_error error;
} racer;

static void *run_racer(void *user)
{
    racer *r = user;
    ps_matcher *matcher = NULL;
    if (create(&r->driver, &matcher, r->request, &r->reply, &r->error) == PS_OK) {
        ps_buffer_truncate(&r->reply, 0);
        accept(&r->driver, matcher, ps_json_get(r->request, "race"), &r->reply, &r->error);
    }
    ps_matcher_destroy(matcher);
    return NULL;
}

static ps_status race(const driver *d, const json_object *request, ps_buffer *reply,
                      ps_error *error)
{
    racer racers[4];
    for (racer *r = racers; r < racers + PS_COUNT(racers); r++) {
        *r = (racer){.driver = *d, .request = request};
        r->driver.allowed = malloc(d->mask_bytes);
        if (!r->driver.allowed || pthread_create(&r->thread, NULL, run_racer, r))
            abort();
    }
    error->code = PS_OK;
    for (racer *r = racers; r < racers + PS_COUNT(racers); r++) {
        pthread_join(r->thread, NULL);
        if (r->error.code == PS_OK)
            ps_buffer_printf(reply, "%c%s", r == racers ? '[' : ',', r->reply.data);
        else
            *error = r->error;
        ps_buffer_free(&r->reply);
        free(r->driver.allowed);
    }
    ps_buffer_append_text(reply, "]");
    return error->code;
}

static ps_status answer(driver *d, const json_object *request, ps_buffer *reply, ps_error *error)
{
    if (ps_json_get(request, "load"))
        return load(d, request, reply, error);
    const size_t index = json_object_get_int(ps_json_get(request, "matcher"));
    if (!d->grammars || index >= PS_COUNT(d->matchers))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "no tokenizer is loaded, or no such matcher");
    if (ps_json_get(request, "race"))
        return race(d, request, reply, error);
    if (ps_json_get(request, "gbnf"))
        return create(d, &d->matchers[index], request, reply, error);
    if (!d->matchers[index])
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the matcher has no grammar");
    if (ps_json_get(request, "accept"))
        return accept(d, d->matchers[index], ps_json_get(request, "accept"), reply, error);
    return follow(d, d->matchers[index], ps_json_get(request, "follow"), reply, error);
}

int main(void)
{
    driver d = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        ps_error error;
        json_object *request;
        ps_buffer reply = {0};
        if (ps_json_parse(line, size, &request, &error) != PS_OK ||
            answer(&d, request, &reply, &error) != PS_OK) {
            json_object *message = json_object_new_string(error.message);
            printf("{\"error\": %s}\n", ps_json_text(message));
            json_object_put(message);
        } else {
            puts(reply.data);
        }
        fflush(stdout);
        ps_buffer_free(&reply);
        json_object_put(request);
    }
    free(line);
    unload(&d);
    return 0;
}
