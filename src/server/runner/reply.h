/* One choice on the runner's thread: events in, notes and masks out. */
#ifndef PS_SERVER_RUNNER_REPLY_H
#define PS_SERVER_RUNNER_REPLY_H

#include "server/runner/job.h"

/* Equips a reply that has its job. False without memory. */
bool ps_reply_open(ps_reply *reply);
void ps_reply_close(ps_reply *reply);
/* Takes an event that has a token or a finish. free() the note. */
ps_status ps_reply_take(ps_reply *reply, const ps_event *event, ps_note **note, ps_error *error);
/* With finite log-probabilities, and its alternatives copied to `room`. */
ps_scored_token ps_scored_token_copy(int32_t id, float logprob, const ps_token_logprob *top,
                                     int32_t n_top, ps_token_logprob *room);

/* ---- Steering: constraints, min_tokens and the thinking budget ---- */

bool ps_steering_is_needed(const ps_reply *reply);
/* A ps_mask_fn for a reply. A failure leaves the mask empty and goes in the job's fault. */
void ps_steering_mask(void *reply, int32_t previous_token, ps_token_set *allowed);
/* Takes a token that doesn't end the reply, before the parser has seen it. */
ps_status ps_steering_accept(ps_reply *reply, int32_t token, bool *was_forced, ps_error *error);

#endif
