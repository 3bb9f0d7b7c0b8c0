#include "server/runner/driver.h"

#include "base/system.h"
#include "server/runner/reply.h"

/* Replies that the engine holds beyond two for each slot, for its scheduler to choose among. The
 * rest wait here, where they take no copy of their prompt and biases. */
enum { N_SPARE_REPLIES = 64 };

void ps_driver_init(ps_driver *driver, ps_engine *engine)
{
    *driver = (ps_driver){.engine = engine};
    TAILQ_INIT(&driver->jobs);
    STAILQ_INIT(&driver->notes);
}

/* ---- Jobs in and out ---- */

static void withdraw(ps_driver *driver, ps_reply *reply)
{
    if (!reply->id)
        return;
    ps_engine_cancel(driver->engine, reply->id); /* which ignores one that has finished */
    reply->id = 0;
    driver->n_in_engine--;
}

/* The job is valid until the notes are sent. */
static void release(ps_driver *driver, ps_job *job)
{
    for (int32_t i = 0; i < job->n_submitted; i++)
        withdraw(driver, &job->replies[i]);
    driver->n_retired += job->outcome.n_choices - job->n_finished;
    job->is_released = true;
    TAILQ_REMOVE(&driver->jobs, job, link);
    job->released = (ps_note){.kind = PS_NOTE_RELEASED, .job = job};
    STAILQ_INSERT_TAIL(&driver->notes, &job->released, link);
}

static bool engine_has_room(const ps_driver *driver)
{
    return driver->n_in_engine < 2 * driver->engine->limits.max_sequences + N_SPARE_REPLIES;
}

/* A job has no more replies in the engine than there are slots, which lets other jobs in between.
 * A prompt's later replies wait until the first has put it in the cache. */
static bool may_submit(const ps_driver *driver, const ps_job *job)
{
    const int32_t next = job->n_submitted, first = next - next % job->task->n_replies;
    return next < job->outcome.n_choices && engine_has_room(driver) &&
           next - job->n_finished < driver->engine->limits.max_sequences &&
           (next == first || job->replies[first].has_read_prompt);
}

static ps_status submit_reply(ps_engine *engine, ps_reply *reply, ps_error *error)
{
    const ps_task *task = reply->job->task;
    if (task->inputs)
        return ps_pooled_submit(engine, &task->inputs[reply->choice],
                                task->request.use_prefix_cache, reply, &reply->id, error);
    ps_request request = ps_job_request(reply->job, reply->choice);
    request.user = reply;
    request.mask = ps_steering_is_needed(reply) ? ps_steering_mask : NULL;
    return ps_engine_submit(engine, &request, &reply->id, error);
}

static ps_status submit_replies(ps_driver *driver, ps_job *job, ps_error *error)
{
    for (; may_submit(driver, job); job->n_submitted++) {
        PS_TRY(submit_reply(driver->engine, &job->replies[job->n_submitted], error));
        driver->n_in_engine++;
    }
    return PS_OK;
}

/* Oldest job first. Each one passed has a reply in the engine, so a long queue costs nothing. */
static void feed_engine(ps_driver *driver)
{
    for (ps_job *job = TAILQ_FIRST(&driver->jobs), *next; job && engine_has_room(driver);
         job = next) {
        next = TAILQ_NEXT(job, link);
        if (submit_replies(driver, job, &job->fault.error) != PS_OK)
            release(driver, job);
    }
}

void ps_driver_add(ps_driver *driver, ps_job *job)
{
    TAILQ_INSERT_TAIL(&driver->jobs, job, link);
}

void ps_driver_drop_cancelled(ps_driver *driver)
{
    for (ps_job *job = TAILQ_FIRST(&driver->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->is_cancelled)
            release(driver, job);
    }
}

/* ---- Steps ---- */

void ps_driver_note_starts(ps_driver *driver)
{
    driver->n_steps++;
    for (int32_t slot = 0; slot < driver->engine->limits.max_sequences; slot++) {
        const ps_sequence *sequence = ps_scheduler_slot(driver->engine->scheduler, slot);
        if (!sequence)
            continue;
        ps_reply *reply = sequence->user;
        ps_job *job = reply->job;
        driver->n_busy_slots++;
        reply->slot = slot;
        if (reply->start_time == 0)
            reply->start_time = ps_system_seconds();
        if (job->started.job)
            continue;
        job->started = (ps_note){.kind = PS_NOTE_STARTED,
                                 .job = job,
                                 .choice = reply->choice,
                                 .slot = slot,
                                 .n_cached = sequence->n_cached};
        STAILQ_INSERT_TAIL(&driver->notes, &job->started, link);
    }
}

static void keep_prompt_scores(const ps_reply *reply, const ps_event *event)
{
    for (int32_t i = 0; i < event->n_prompt_logprobs; i++) {
        const ps_prompt_logprob *given = &event->prompt_logprobs[i];
        ps_scored_token *score = &reply->prompt_scores[given->position];
        *score = ps_scored_token_copy(given->token, given->logprob, given->top, given->n_top,
                                      (ps_token_logprob *)score->top);
    }
}

static ps_status take_event(ps_driver *driver, const ps_event *event, double now, ps_error *error)
{
    ps_reply *reply = event->user;
    ps_job *job = reply->job;
    if (error->code != PS_OK) /* from a mask of this job */
        return error->code;
    if (event->finish == PS_FINISH_ERROR)
        return PS_FAIL(error, PS_ERROR_FORMAT, "%s", event->error);
    keep_prompt_scores(reply, event);
    if (event->token < 0 && event->finish == PS_FINISH_NONE)
        return PS_OK;
    if (reply->vector)
        ps_pooled_read(driver->engine, event, job->task->vector_size, job->task->normalises,
                       reply->vector);

    ps_note *note;
    PS_TRY(ps_reply_take(reply, event, &note, error));
    note->time = now;
    STAILQ_INSERT_TAIL(&driver->notes, note, link);
    reply->has_read_prompt = true;
    if (note->end != PS_END_NONE) {
        withdraw(driver, reply);
        job->n_finished++;
        driver->n_retired++;
    }
    return PS_OK;
}

void ps_driver_step(ps_driver *driver)
{
    const ps_event *events;
    size_t n_events;
    ps_error error;
    feed_engine(driver);
    if (ps_engine_step(driver->engine, &events, &n_events, &error) != PS_OK) {
        while (!TAILQ_EMPTY(&driver->jobs)) {
            TAILQ_FIRST(&driver->jobs)->fault.error = error;
            release(driver, TAILQ_FIRST(&driver->jobs));
        }
        return;
    }
    const double now = ps_system_seconds();
    for (const ps_event *event = events; event < events + n_events; event++) {
        const ps_reply *reply = event->user;
        ps_job *job = reply->job;
        /* A reply that a stop string has ended may have had further tokens in the same step. */
        if (reply->id && !job->is_released &&
            (take_event(driver, event, now, &job->fault.error) != PS_OK ||
             job->n_finished == job->outcome.n_choices))
            release(driver, job);
    }
}

void ps_driver_describe(const ps_driver *driver, ps_census *census, ps_slot_state *slots)
{
    const ps_scheduler *scheduler = driver->engine->scheduler;
    *census = (ps_census){.cache_usage = ps_scheduler_cache_usage(scheduler),
                          .snapshots = ps_scheduler_snapshots(scheduler),
                          .n_retired = driver->n_retired,
                          .n_preemptions = ps_scheduler_preemptions(scheduler),
                          .n_steps = driver->n_steps,
                          .n_busy_slots = driver->n_busy_slots,
                          .drafts = ps_scheduler_drafts(scheduler)};
    for (int32_t slot = 0; slot < driver->engine->limits.max_sequences; slot++) {
        const ps_sequence *sequence = ps_scheduler_slot(scheduler, slot);
        slots[slot].is_busy = false; /* the rest describes its last request */
        if (!sequence)
            continue;
        census->n_running++;
        slots[slot] = (ps_slot_state){.is_busy = true,
                                      .task = sequence->id,
                                      .n_prompt = sequence->n_prompt,
                                      .n_generated = sequence->n_known - sequence->n_prompt,
                                      .max_tokens = sequence->max_length - sequence->n_prompt,
                                      .sampling = sequence->sampling};
    }
}
