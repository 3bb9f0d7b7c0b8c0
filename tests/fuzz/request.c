/* The target that takes a request from its body to a job, and a made-up reply back to the
 * protocol's shape. It makes the calls of server/http/call.c, with no socket, thread or model. */
#include "fuzz.h"
#include "server/http/body.h"
#include "server/route.h"
#include "server/runner/reply.h"

enum { CONTEXT_SIZE = 4096, SHORT_CONTEXT_SIZE = 16 };
enum { BODY_BYTES = 64 << 20, MAX_ANSWERED_CHOICES = 4 };

/* The engine has only what a route may read. */
static ps_service create_service(ps_slice names, ps_use use)
{
    static ps_settings *settings;
    static ps_plan plan;
    static ps_engine engine;
    ps_error error;
    if (!settings) {
        static int32_t end = FUZZ_END_TOKEN;
        settings = ps_settings_create();
        REQUIRE(settings);
        engine = (ps_engine){.plan = &plan, .limits = {.max_sequences = 1}};
        plan.vocab_size = ps_tokenizer_size(fuzz_model_tokenizer());
        REQUIRE_OK(
            ps_defaults_read(settings, NULL, NULL, plan.vocab_size, &engine.defaults, &error));
        engine.defaults.stop_ids = (ps_stop_ids){&end, .count = 1};
        engine.defaults.has_seed = true;
    }
    engine.model = fuzz_model_for(use, names);
    engine.limits.max_positions = fuzz_has(names, "short") ? SHORT_CONTEXT_SIZE : CONTEXT_SIZE;
    engine.tokenizer = fuzz_has(names, "wordless") ? NULL : (ps_tokenizer *)fuzz_model_tokenizer();
    ps_service service = {settings, &engine, .model_name = "model",
                          .why_no_dialect = {PS_ERROR_UNSUPPORTED, "the model has no template"}};
    if (!engine.tokenizer)
        return service;
    service.dialect = fuzz_model_dialect(names);
    REQUIRE_OK(ps_grammars_create(engine.tokenizer, plan.vocab_size, engine.defaults.stop_ids.ids,
                                  1, &service.grammars, &error));
    return service;
}

/* By the first word of `names`. */
static const ps_route_entry *find_route(ps_slice names)
{
    const ps_route_entry *const protocols[] = {ps_openai_routes, ps_responses_routes,
                                               ps_anthropic_routes, ps_llama_routes,
                                               ps_pooling_routes};
    const char *space = memchr(names.data, ' ', names.size);
    const size_t size = space ? (size_t)(space - names.data) : names.size;
    for (size_t i = 0; i < PS_COUNT(protocols); i++)
        for (const ps_route_entry *route = protocols[i]; route->path; route++)
            if (route->is_post && strlen(route->path) == size &&
                !memcmp(route->path, names.data, size))
                return route;
    return NULL;
}

static void check_frames(ps_slice stream)
{
    static const char prefix[] = "data: ";
    for (size_t start = 0; start < stream.size;) {
        const char *end = memchr(stream.data + start, '\n', stream.size - start);
        REQUIRE(end);
        const ps_slice line = ps_slice_cut(stream, start, (size_t)(end - stream.data));
        if (ps_slice_starts_with(line, ps_slice_of("data: {")))
            fuzz_require_json(ps_slice_cut(line, strlen(prefix), line.size));
        start += line.size + 1;
    }
}

/* Takes one of the engine's events through the runner's parts to the route. */
static ps_status deliver(const ps_route_entry *route, ps_exchange *exchange, ps_reply *reply,
                         const ps_event *event)
{
    ps_note *note = NULL;
    PS_TRY(ps_reply_take(reply, event, &note, &exchange->fault.error));
    ps_delta *deltas = NULL;
    size_t deltas_capacity = 0;
    ps_update update;
    REQUIRE(ps_outcome_add(&reply->job->outcome, exchange->task.n_replies, note, &deltas,
                           &deltas_capacity, &update));
    if (exchange->task.stream || route->use == PS_USE_EMBED)
        route->update(exchange, &update);
    free(deltas);
    free(note);
    return PS_OK;
}

/* The model says `ids` and stops. A token that a grammar refuses fails the choice. */
static ps_status answer_choice(const ps_route_entry *route, ps_exchange *exchange, ps_reply *reply,
                               const int32_t *ids, size_t n_ids)
{
    const ps_request *request = &exchange->task.request;
    for (size_t i = 0; !exchange->outcome->choices[reply->choice].end; i++) {
        const ps_token_logprob top = {i < n_ids ? ids[i] : FUZZ_END_TOKEN, -0.5F};
        const bool is_last = request->max_tokens >= 0 && i + 1 >= (size_t)request->max_tokens;
        const ps_event event = {.token = request->max_tokens ? top.token : -1,
                                .logprob = top.logprob,
                                .top = &top,
                                .n_top = request->max_tokens && request->n_top,
                                .finish = is_last || i >= n_ids ? PS_FINISH_LENGTH : 0};
        PS_TRY(deliver(route, exchange, reply, &event));
    }
    return PS_OK;
}

/* The engine takes an input without checking it again. Its vector is made of its ids. */
static ps_status answer_input(const ps_route_entry *route, ps_exchange *exchange, ps_reply *reply)
{
    const ps_input *input = &exchange->task.inputs[reply->choice];
    ps_error error;
    REQUIRE_OK(ps_pooled_check(exchange->service->engine, input, &error));
    for (int32_t i = 0; i < exchange->task.vector_size; i++)
        reply->vector[i] = 1 / (3.0F + (float)input->ids[(size_t)i % input->n_ids]);
    return deliver(route, exchange, reply, &(ps_event){.token = -1, .finish = PS_FINISH_LENGTH});
}

static void answer(const ps_route_entry *route, ps_exchange *exchange, ps_job *job, ps_slice text)
{
    int32_t *ids;
    size_t n_ids;
    ps_error error;
    const bool is_stream = exchange->task.stream;
    if (job->outcome.n_choices > MAX_ANSWERED_CHOICES ||
        ps_tokenizer_encode(fuzz_model_tokenizer(), text.data, text.size, false, &ids, &n_ids,
                            &error) != PS_OK)
        return;
    exchange->outcome = ps_job_outcome(job);
    if (is_stream && route->begin)
        route->begin(exchange);
    ps_status status = PS_OK;
    for (int32_t i = 0; status == PS_OK && i < job->outcome.n_choices; i++)
        status = exchange->task.inputs
                     ? answer_input(route, exchange, &job->replies[i])
                     : answer_choice(route, exchange, &job->replies[i], ids, n_ids);
    free(ids);
    if (status == PS_OK)
        route->end(exchange);
    else if (is_stream)
        route->abort(exchange);
    else
        route->refuse(exchange);
    (is_stream ? check_frames : fuzz_require_json)(ps_slice_of_buffer(&exchange->out));
}

/* Whatever is wrong with a request is the client's fault, and is told in the protocol's shape. */
static void refuse(const ps_route_entry *route, ps_exchange *exchange)
{
    if (ps_fault_status(&exchange->fault) >= 500)
        fuzz_fail(__FILE__, __LINE__, exchange->fault.error.message);
    ps_buffer_free(&exchange->out);
    const bool is_stream = route->refuse(exchange) == 200;
    (is_stream ? check_frames : fuzz_require_json)(ps_slice_of_buffer(&exchange->out));
}

bool fuzz_request(const ps_slice *parts)
{
    const ps_route_entry *route = find_route(parts[0]);
    if (!route)
        return false;
    const ps_service service = create_service(parts[0], route->use);
    ps_exchange exchange = {.service = &service,
                            .path = route->path,
                            .query = "",
                            .id = "id",
                            .task = ps_task_default(&service),
                            .state = calloc(1, PS_MAX(route->state_size, 1))};
    ps_body_budget budget = {.limit_bytes = BODY_BYTES};
    size_t held_bytes = 0;
    ps_job *job = NULL;
    ps_status status = ps_body_parse((char *)parts[1].data, parts[1].size, &budget, &held_bytes,
                                     &exchange.body, &exchange.fault);
    if (status == PS_OK)
        status = route->read(&exchange);
    if (status == PS_OK && route->end)
        status = ps_job_create(&service, &exchange.task, &job, &exchange.fault);
    if (!fuzz_took(status, &exchange.fault.error))
        refuse(route, &exchange);
    else if (job)
        answer(route, &exchange, job, parts[2]);
    else
        fuzz_require_json(ps_slice_of_buffer(&exchange.out));

    ps_job_destroy(job);
    ps_task_free(&exchange.task);
    json_object_put(exchange.body);
    ps_buffer_free(&exchange.out);
    free(exchange.state);
    ps_grammars_destroy(service.grammars);
    return status == PS_OK;
}
