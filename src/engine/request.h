/* Checking a request where it enters. Nothing behind these checks can refuse one. */
#ifndef PS_ENGINE_REQUEST_H
#define PS_ENGINE_REQUEST_H

#include "base/error.h"

enum { PS_MAX_DRY_BREAKERS = 64, PS_MAX_DRY_BREAKER_BYTES = 256 };

/* Refuses a value out of range by its name. */
ps_status ps_sampling_check(const ps_sampling *sampling, ps_error *error);

/* The same for all of a request but its prompt. */
ps_status ps_request_check_options(const ps_request *request, int32_t vocab_size, ps_error *error);

/* Refuses an id that the model lacks. */
ps_status ps_request_check_ids(const int32_t *ids, size_t n_ids, int32_t vocab_size,
                               ps_error *error);

/* With a top_k of 0 in place of one that can't bind. */
ps_sampling ps_sampling_normalised(ps_sampling sampling, int32_t vocab_size);

/* Checks the whole request and puts it in the form that the scheduler and back ends expect:
 * max_tokens is from 0 to what the context leaves, a top_k that can't bind is 0, and no more
 * alternatives are wanted than there are tokens. */
ps_status ps_request_normalise(ps_request *request, int32_t vocab_size, int32_t context_size,
                               ps_error *error);

#endif
