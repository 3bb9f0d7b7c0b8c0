/* A token's way: detokenizer, then the dialect's parser, then for the answer's text the stops. */
#include "server/runner/reply.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/sampling.h"

static void add_piece(ps_reply *reply, ps_piece_kind kind, const char *text, size_t size)
{
    if (size == 0)
        return;
    const ps_piece_head head = {kind, size};
    ps_buffer_append(&reply->pieces, &head, sizeof head);
    ps_buffer_append(&reply->pieces, text, size);
}

/* ---- Stops ---- */

/* Passes on the first `size` bytes that are held. */
static void pass_held(ps_reply *reply, size_t size)
{
    ps_buffer *held = &reply->held;
    if (size == 0)
        return;
    add_piece(reply, PS_PIECE_TEXT, held->data, size);
    memmove(held->data, held->data + size, held->size - size);
    ps_buffer_truncate(held, held->size - size);
}

/* Where the earliest stop begins, if the held text has one. It becomes the reply's stop. */
static size_t find_stop(ps_reply *reply)
{
    const ps_task *task = reply->job->task;
    const ps_buffer *held = &reply->held;
    size_t earliest = held->size;
    for (const ps_text *stop = task->stops; stop < task->stops + task->n_stops; stop++) {
        const char *at = memmem(held->data, held->size, stop->text, stop->size);
        if (at && (size_t)(at - held->data) < earliest) {
            earliest = at - held->data;
            reply->stop = *stop;
        }
    }
    return earliest;
}

static bool begins_stop(const ps_task *task, const char *text, size_t size)
{
    for (const ps_text *stop = task->stops; stop < task->stops + task->n_stops; stop++)
        if (size < stop->size && !memcmp(text, stop->text, size))
            return true;
    return false;
}

/* As in vLLM, no stop ends a reply within its first min_tokens. */
static bool stops_apply(const ps_reply *reply)
{
    const ps_task *task = reply->job->task;
    return task->n_stops > 0 && reply->n_generated > task->min_tokens;
}

static void take_piece(void *user, ps_piece_kind kind, const char *text, size_t size)
{
    ps_reply *reply = user;
    ps_buffer *held = &reply->held;
    if (reply->stop.text)
        return;
    if (kind != PS_PIECE_TEXT || !stops_apply(reply)) {
        pass_held(reply, held->size);
        add_piece(reply, kind, text, size);
        return;
    }
    ps_buffer_append(held, text, size);
    if (held->failed)
        return;
    size_t n_settled = find_stop(reply);
    if (reply->stop.text) {
        ps_buffer_truncate(held, n_settled);
    } else {
        n_settled = 0;
        while (n_settled < held->size &&
               !begins_stop(reply->job->task, held->data + n_settled, held->size - n_settled))
            n_settled++;
    }
    pass_held(reply, n_settled);
}

/* A special token isn't part of the text, but a stop may name it. */
static const ps_text *stop_spelled(const ps_reply *reply, const ps_buffer *spelling)
{
    const ps_task *task = reply->job->task;
    for (size_t i = 0; stops_apply(reply) && i < task->n_stops; i++)
        if (task->stops[i].size == spelling->size &&
            !memcmp(task->stops[i].text, spelling->data, spelling->size))
            return &task->stops[i];
    return NULL;
}

/* ---- Text ---- */

/* Passes on what was decoded. A lack of memory stays in that buffer's `failed`. */
static void pass_decoded(ps_reply *reply, bool is_special)
{
    ps_buffer *text = &reply->decoded;
    if (text->size == 0)
        return;
    if (reply->parser)
        text->failed |= !ps_reply_parser_push(reply->parser, text->data, text->size, is_special);
    else if (!is_special || reply->job->task->keeps_special_tokens)
        take_piece(reply, PS_PIECE_TEXT, text->data, text->size);
    ps_buffer_truncate(text, 0);
}

static void flush_detokenizer(ps_reply *reply)
{
    if (reply->detokenizer)
        ps_detokenizer_finish(reply->detokenizer, &reply->decoded);
    pass_decoded(reply, /*is_special=*/false);
}

static void finish_text(ps_reply *reply)
{
    flush_detokenizer(reply);
    if (reply->parser)
        reply->decoded.failed |= !ps_reply_parser_finish(reply->parser);
    pass_held(reply, reply->held.size);
}

/* Gives the stop that names the token, if it is special and there is one. */
static const ps_text *decode(ps_reply *reply, int32_t token)
{
    const ps_tokenizer *tokenizer = reply->job->service->engine->tokenizer;
    if (!tokenizer)
        return NULL;
    const bool is_special = ps_tokenizer_is_special(tokenizer, token);
    if (is_special) {
        flush_detokenizer(reply);
        ps_tokenizer_token_bytes(tokenizer, token, &reply->decoded);
        const ps_text *stop = stop_spelled(reply, &reply->decoded);
        if (stop) {
            ps_buffer_truncate(&reply->decoded, 0);
            return stop;
        }
    } else {
        ps_detokenizer_push(reply->detokenizer, token, &reply->decoded);
    }
    pass_decoded(reply, is_special);
    return NULL;
}

bool ps_reply_open(ps_reply *reply)
{
    const ps_service *service = reply->job->service;
    const ps_task *task = reply->job->task;
    const bool is_chat = task->conversation.messages != NULL;
    if (!service->engine->tokenizer)
        return true;
    reply->detokenizer = ps_detokenizer_create(service->engine->tokenizer,
                                               !ps_job_request(reply->job, 0).starts_text,
                                               /*skip_special=*/true);
    if (is_chat)
        reply->parser = ps_reply_parser_create(service->dialect, &task->conversation,
                                               &task->rendered, take_piece, reply);
    return reply->detokenizer && (reply->parser || !is_chat);
}

void ps_reply_close(ps_reply *reply)
{
    ps_detokenizer_destroy(reply->detokenizer);
    ps_reply_parser_destroy(reply->parser);
    ps_matcher_destroy(reply->matcher);
    ps_buffer_free(&reply->decoded);
    ps_buffer_free(&reply->held);
    ps_buffer_free(&reply->pieces);
}

/* ---- Notes ---- */

static bool is_reasoning(const ps_reply *reply)
{
    return reply->parser && ps_reply_parser_is_reasoning(reply->parser);
}

/* Sets the note's end, stop and is_reasoning. */
static ps_status read_event(ps_reply *reply, const ps_event *event, ps_note *note, ps_error *error)
{
    const ps_text *named_stop = NULL;
    reply->n_generated += event->token >= 0;
    if (event->token >= 0 && ps_sample_in_set(reply->job->ends, event->token)) {
        note->end = PS_END_TOKEN;
    } else if (event->token >= 0) {
        const bool was_reasoning = is_reasoning(reply);
        bool was_forced;
        PS_TRY(ps_steering_accept(reply, event->token, &was_forced, error));
        named_stop = decode(reply, event->token);
        note->is_reasoning = was_reasoning && is_reasoning(reply) && !was_forced;
        reply->n_reasoning_tokens += note->is_reasoning;
    }
    if (!note->end && event->finish)
        note->end = reply->vector ? PS_END_TOKEN : PS_END_LENGTH;
    if (!reply->stop.text && (note->end || named_stop))
        finish_text(reply);
    if (reply->stop.text || named_stop) {
        note->end = PS_END_STOP;
        note->stop = reply->stop.text ? reply->stop : *named_stop;
    }
    const bool failed = reply->decoded.failed || reply->held.failed || reply->pieces.failed;
    return failed ? PS_FAIL_MEMORY(error) : PS_OK;
}

ps_status ps_reply_take(ps_reply *reply, const ps_event *event, ps_note **note, ps_error *error)
{
    ps_note head = {.kind = PS_NOTE_UPDATE,
                    .job = reply->job,
                    .choice = reply->choice,
                    .slot = reply->slot,
                    .n_cached = event->n_cached,
                    .n_drafted = event->n_drafted,
                    .n_drafts_accepted = event->n_drafts_accepted,
                    .start_time = reply->start_time};
    PS_TRY(read_event(reply, event, &head, error));

    *note = malloc(sizeof head + event->n_top * sizeof *event->top + reply->pieces.size);
    if (!*note)
        return PS_FAIL_MEMORY(error);
    ps_token_logprob *top = (ps_token_logprob *)(*note + 1);
    head.token = ps_scored_token_copy(event->token, event->logprob, event->top, event->n_top, top);
    head.pieces_size = reply->pieces.size;
    if (head.pieces_size)
        head.pieces = memcpy(top + event->n_top, reply->pieces.data, head.pieces_size);
    ps_buffer_truncate(&reply->pieces, 0);
    **note = head;
    return PS_OK;
}

ps_scored_token ps_scored_token_copy(int32_t id, float logprob, const ps_token_logprob *top,
                                     int32_t n_top, ps_token_logprob *room)
{
    for (int32_t i = 0; i < n_top; i++)
        room[i] = (ps_token_logprob){top[i].token, fmaxf(top[i].logprob, -FLT_MAX)};
    return (ps_scored_token){id, fmaxf(logprob, -FLT_MAX), n_top, room};
}
