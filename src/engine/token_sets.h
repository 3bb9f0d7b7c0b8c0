/* The sets of tokens that sampler stages treat specially, found from the tokens' text. */
#ifndef PS_ENGINE_TOKEN_SETS_H
#define PS_ENGINE_TOKEN_SETS_H

#include "engine/defaults.h"

size_t ps_token_set_bytes(int32_t vocab_size);
/* An empty set to free(), or NULL without memory. */
ps_token_set *ps_token_set_create(int32_t vocab_size);
void ps_token_set_add(ps_token_set *set, int32_t token);
/* Clears the bits past the vocabulary, and tells whether a token is left. */
bool ps_token_set_trim(ps_token_set *set, int32_t vocab_size);

/* One for each engine. Finding a set decodes the whole vocabulary, so it waits for first use. */
typedef struct {
    const ps_tokenizer *tokenizer; /* NULL when the tokens have no text */
    const ps_defaults *defaults;
    int32_t vocab_size;

    ps_token_set *default_breakers, *spared; /* NULL until then */
} ps_token_sets;

void ps_token_sets_free(ps_token_sets *sets);

/* The tokens whose text contains one of the request's DRY breakers. free() the set. NULL without
 * memory. */
ps_token_set *ps_token_sets_breakers(ps_token_sets *sets, const ps_request *request);
/* What XTC spares: the stop ids, and the tokens whose text is only line ends. NULL without memory.
 */
const ps_token_set *ps_token_sets_spared(ps_token_sets *sets);

#endif
