/* What the runner's parts share: a job, its replies, and the notes that cross between threads. */
#ifndef PS_SERVER_RUNNER_JOB_H
#define PS_SERVER_RUNNER_JOB_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "server/runner.h"

/* In a note's `pieces`, each of these is followed by its text, without padding. */
typedef struct {
    ps_piece_kind kind;
    size_t size;
} ps_piece_head;

/* From the runner's thread to the HTTP thread. */
typedef struct ps_note {
    STAILQ_ENTRY(ps_note) link;
    enum { PS_NOTE_STARTED, PS_NOTE_UPDATE, PS_NOTE_RELEASED } kind;
    ps_job *job;

    int32_t choice, slot, n_cached, n_drafted, n_drafts_accepted;
    double start_time, time; /* when the choice got a slot, and when the note was written */

    /* Of an update, which is one allocation with what it points to */
    ps_scored_token token; /* its id is -1 when there is none */
    bool is_reasoning;     /* the token */
    const char *pieces;
    size_t pieces_size;
    ps_end end;
    ps_text stop;
} ps_note;

STAILQ_HEAD(ps_notes, ps_note);

/* One choice while it is generated. The runner's thread alone uses it, once it is submitted. */
typedef struct {
    ps_job *job;
    int32_t choice;
    ps_request_id id; /* 0 unless the engine has it */
    int32_t slot;
    double start_time; /* 0 until it has had a slot */
    bool has_read_prompt;
    ps_scored_token *prompt_scores; /* the outcome's */
    float *vector;                  /* likewise */
    int32_t n_generated, n_reasoning_tokens;

    /* Its text */
    ps_detokenizer *detokenizer; /* NULL without a tokenizer */
    ps_reply_parser *parser;     /* NULL unless it is a chat's */
    ps_buffer decoded;           /* the latest token's */
    ps_buffer held;              /* the answer's end, which may begin a stop */
    ps_buffer pieces;            /* for its next note */
    ps_text stop;                /* once one is found */

    /* Its steering */
    ps_matcher *matcher; /* NULL without a constraint */
    bool is_past_end;    /* of its grammar, with ignore_eos */
    size_t n_forced;     /* tokens of reasoning_end so far */
    int n_missing_bytes; /* of the last character; counted only under a thinking budget */
} ps_reply;

struct ps_job {
    /* Fixed by ps_job_create */
    const ps_service *service;
    const ps_task *task;
    ps_token_set *ends;     /* the tokens that end a reply */
    int32_t *reasoning_end; /* NULL unless the thinking budget can run out */
    size_t n_reasoning_end;

    /* The runner's thread's, until it sends `released`. It also fills in each prompt's scores and
     * vector, before the first note that lets the HTTP thread read them. */
    TAILQ_ENTRY(ps_job) link;
    ps_reply *replies; /* [outcome.n_choices] */
    int32_t n_submitted, n_finished;
    bool is_released;
    ps_fault fault;
    ps_note started, released; /* here, so that sending them can't fail */

    /* The HTTP thread's */
    void *user;
    ps_outcome outcome;
    double arrival_time;
    int32_t n_ended; /* choices */
    bool lacked_memory;
    atomic_bool is_cancelled; /* the runner's thread reads it */
};

/* The engine's request for one choice, not yet normalised. */
ps_request ps_job_request(const ps_job *job, int32_t choice);
/* Frees what borrows from the task, so that `released` may free that. */
void ps_job_close_replies(ps_job *job);
/* The field that a fault of its grammar is blamed on. */
const char *ps_job_constraint_name(const ps_job *job);

/* Adds an update's note to the outcome. `deltas` is a malloc'ed array to reuse. False without
 * memory. */
bool ps_outcome_add(ps_outcome *outcome, int32_t n_replies, const ps_note *note, ps_delta **deltas,
                    size_t *deltas_capacity, ps_update *update);
/* Takes what any note says about its choice's start. */
void ps_outcome_start(ps_outcome *outcome, int32_t n_replies, const ps_note *note);
void ps_outcome_free(ps_outcome *outcome);

#endif
