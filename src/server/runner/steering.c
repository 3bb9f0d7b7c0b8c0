/* Which tokens a reply may go on with. */
#include <string.h>

#include "backends/sampling.h"
#include "server/runner/reply.h"

/* How far reasoning may pass its budget to finish a character. Only broken text needs more. */
enum { MAX_OVERRUN_TOKENS = 16 };

bool ps_steering_is_needed(const ps_reply *reply)
{
    return reply->matcher || reply->job->reasoning_end || reply->job->task->min_tokens > 0;
}

/* ---- The thinking budget ---- */

/* The next token of reasoning_end if the budget calls for it, or -1. */
static int32_t forced_token(const ps_reply *reply)
{
    const ps_job *job = reply->job;
    if (!job->reasoning_end)
        return -1;
    const int32_t overrun = reply->n_reasoning_tokens - job->task->thinking_budget;
    const bool is_due = overrun >= (reply->n_missing_bytes ? MAX_OVERRUN_TOKENS : 0) &&
                        ps_reply_parser_is_reasoning(reply->parser);
    return is_due || reply->n_forced > 0 ? job->reasoning_end[reply->n_forced] : -1;
}

static void count_missing_bytes(ps_reply *reply, int32_t token)
{
    ps_buffer *bytes = &reply->decoded;
    ps_tokenizer_token_bytes(reply->job->service->engine->tokenizer, token, bytes);
    for (size_t i = 0; i < bytes->size; i++) {
        const unsigned char byte = bytes->data[i];
        if ((byte & 0xc0) == 0x80)
            reply->n_missing_bytes -= reply->n_missing_bytes > 0;
        else
            reply->n_missing_bytes = (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
    }
    ps_buffer_truncate(bytes, 0);
}

/* ---- Masks ---- */

static ps_status blame_constraint(const ps_reply *reply, ps_error *error)
{
    return ps_error_prefix(error, "%s", ps_job_constraint_name(reply->job));
}

/* Unless nothing else is allowed, as at the end of a grammar. */
static void ban_ends(const ps_job *job, ps_token_set *allowed, size_t n_words)
{
    ps_token_set others = 0;
    for (size_t i = 0; i < n_words; i++)
        others |= allowed[i] & ~job->ends[i];
    for (size_t i = 0; others && i < n_words; i++)
        allowed[i] &= ~job->ends[i];
}

/* Once one has been drawn. A config may also name ids that the model doesn't have. */
static int32_t first_end_token(const ps_engine *engine)
{
    const int32_t *id = engine->defaults.stop_ids.ids;
    while (*id >= engine->plan->vocab_size)
        id++;
    return *id;
}

void ps_steering_mask(void *user, int32_t previous_token, ps_token_set *allowed)
{
    (void)previous_token; /* ps_steering_accept has had it */
    ps_reply *reply = user;
    ps_job *job = reply->job;
    const ps_engine *engine = job->service->engine;
    const size_t size = ps_token_set_bytes(engine->plan->vocab_size);
    if (reply->is_past_end) {
        ps_token_set_add(allowed, first_end_token(engine));
        return;
    }
    if (!reply->matcher) {
        memset(allowed, 0xff, size);
        ps_token_set_trim(allowed, engine->plan->vocab_size);
    } else if (ps_matcher_allow(reply->matcher, allowed, &job->fault.error) != PS_OK) {
        blame_constraint(reply, &job->fault.error);
        memset(allowed, 0, size);
        return;
    }
    /* Where a grammar forbids the reasoning's end, that is tried again after the next token. */
    const int32_t forced = forced_token(reply);
    if (forced >= 0 && ps_sample_in_set(allowed, forced)) {
        memset(allowed, 0, size);
        ps_token_set_add(allowed, forced);
    } else if (reply->n_generated < job->task->min_tokens) {
        ban_ends(job, allowed, size / sizeof *allowed);
    }
}

ps_status ps_steering_accept(ps_reply *reply, int32_t token, bool *was_forced, ps_error *error)
{
    const ps_job *job = reply->job;
    *was_forced = token == forced_token(reply);
    if (job->reasoning_end) {
        reply->n_forced = *was_forced ? (reply->n_forced + 1) % job->n_reasoning_end : 0;
        count_missing_bytes(reply, token);
    }
    if (!reply->matcher)
        return PS_OK;
    reply->is_past_end |= ps_stop_ids_contain(&job->service->engine->defaults.stop_ids, token);
    if (!reply->is_past_end && ps_matcher_accept(reply->matcher, token, error) != PS_OK)
        return blame_constraint(reply, error);
    return PS_OK;
}
