/* Requests in, events out: the loop that joins the scheduler to the back end. */
#include "base/system.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "engine/struct_sizes.h"

void ps_engine_default_request_sized(const ps_engine *engine, ps_request *request,
                                     size_t request_size, size_t sampling_size)
{
    ps_request usual = engine->defaults.request;
    if (!engine->defaults.has_seed)
        usual.sampling.seed = ps_system_random() >> 11; /* exact in any reader of JSON */
    ps_struct_give_request(&usual, request, request_size, sampling_size);
}

ps_status ps_engine_submit_sized(ps_engine *engine, const ps_request *request, ps_request_id *id,
                                 ps_error *error, size_t request_size, size_t sampling_size)
{
    PS_TRY(ps_engine_check_use(engine, PS_USE_GENERATE, error));
    ps_request normal = engine->defaults.request;
    PS_TRY(ps_struct_take_request(request, request_size, sampling_size, &normal, error));
    PS_TRY(ps_request_normalise(&normal, engine->plan->vocab_size, engine->limits.max_positions,
                                error));
    const ps_route route =
        ps_routing_choose(&engine->routing, &normal.sampling, engine->plan->vocab_size);
    ps_sequence *sequence =
        ps_sequence_create(&normal, engine->last_id + 1, route, &engine->token_sets,
                           engine->speculation.drafter == PS_SPECULATE_LOOKUP);
    if (!sequence)
        return PS_FAIL_MEMORY(error);
    ps_scheduler_add(engine->scheduler, sequence);
    *id = ++engine->last_id;
    return PS_OK;
}

ps_route_choice ps_engine_route(const ps_engine *engine, const ps_sampling *sampling)
{
    const ps_sampling normal = ps_sampling_normalised(*sampling, engine->plan->vocab_size);
    return ps_routing_explain(&engine->routing, &normal, engine->plan->vocab_size);
}

void ps_engine_cancel(ps_engine *engine, ps_request_id id)
{
    ps_scheduler_cancel(engine->scheduler, id);
}

bool ps_engine_busy(const ps_engine *engine)
{
    return ps_scheduler_busy(engine->scheduler);
}

/* With room for two steps, a GPU runs the second while the host handles the first's results. */
static ps_status submit_steps(ps_engine *engine, ps_error *error)
{
    ps_backend *backend = engine->backend;
    /* The caller has heard the last step's tokens by now, and so can its mask hooks. */
    const ps_token_set *const *masks = ps_scheduler_take_masks(engine->scheduler);
    if (masks)
        PS_TRY(backend->ops->draw(backend, masks, error));
    ps_step redraw;
    if (ps_scheduler_take_redraw(engine->scheduler, &redraw))
        return backend->ops->submit(backend, &redraw, error);
    for (bool is_planned = true; is_planned && ps_scheduler_steps_in_flight(engine->scheduler) <
                                                   backend->steps_in_flight;) {
        ps_round round;
        is_planned = ps_scheduler_plan(engine->scheduler, &round);
        if (is_planned && engine->on_planned)
            engine->on_planned(engine->on_planned_user);
        for (int32_t i = 0; i < round.n_steps; i++)
            PS_TRY(backend->ops->submit(backend, &round.steps[i], error));
    }
    return PS_OK;
}

/* Makes `event` the last of a request whose text found no memory. That is the sequence of advance
 * `index`. Returns the index of its last advance, since drafts may have given it several. */
static int32_t end_without_text(ps_engine *engine, int32_t index, int32_t n_advances,
                                ps_event *event)
{
    const ps_advance *advances = engine->advances;
    while (index + 1 < n_advances && advances[index + 1].event.request == event->request)
        index++;
    if (advances[index].event.finish == PS_FINISH_NONE)
        ps_scheduler_cancel(engine->scheduler, event->request);
    else
        ps_sequence_destroy(advances[index].sequence);
    event->token = -1;
    event->n_top = 0;
    event->finish = PS_FINISH_ERROR;
    event->error = "out of memory";
    return index;
}

/* Makes an event with its text of each advance, and destroys the sequences that have finished.
 * Returns the number of events. */
static size_t write_events(ps_engine *engine, int32_t n_advances)
{
    size_t n_events = 0;
    ps_buffer_truncate(&engine->text, 0);
    for (int32_t i = 0; i < n_advances; i++) {
        ps_sequence *sequence = engine->advances[i].sequence;
        ps_event *event = &engine->events[n_events++];
        const size_t start = engine->text.size;
        *event = engine->advances[i].event;
        ps_sequence_append_text(sequence, event, &engine->text);
        if (engine->text.failed) {
            engine->text.failed = false;
            ps_buffer_truncate(&engine->text, start);
            i = end_without_text(engine, i, n_advances, event);
        } else if (event->finish != PS_FINISH_NONE) {
            ps_sequence_destroy(sequence);
        }
        event->text_size = engine->text.size - start;
    }
    /* Only now has the buffer stopped moving. */
    const char *text = engine->text.data;
    for (size_t i = 0; i < n_events; i++) {
        engine->events[i].text = text;
        text += engine->events[i].text_size;
    }
    return n_events;
}

static ps_status run_step(ps_engine *engine, size_t *n_events, ps_error *error)
{
    PS_TRY(submit_steps(engine, error));
    if (ps_scheduler_steps_in_flight(engine->scheduler) == 0)
        return PS_OK;
    PS_TRY(ps_plan_pool(engine->plan)
               ? ps_pooled_collect(engine, error)
               : engine->backend->ops->collect(engine->backend, engine->sampled, error));
    const int32_t n = ps_scheduler_complete(engine->scheduler, engine->sampled, engine->advances);
    *n_events = write_events(engine, n);
    return PS_OK;
}

ps_status ps_engine_step_sized(ps_engine *engine, const ps_event **events, size_t *n_events,
                               ps_error *error, size_t event_size)
{
    *events = engine->events;
    *n_events = 0;
    PS_TRY(PS_STRUCT_CHECK(ps_event, event_size, error));
    if (engine->failure.code == PS_OK && run_step(engine, n_events, error) != PS_OK)
        engine->failure = *error;
    if (engine->failure.code != PS_OK)
        *error = engine->failure;
    ps_struct_shrink_array(engine->events, *n_events, sizeof(ps_event), event_size);
    return engine->failure.code;
}
