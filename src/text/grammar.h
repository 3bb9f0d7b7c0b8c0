/* Constrained output: a grammar in GBNF, and the tokens that it allows next. */
#ifndef PS_TEXT_GRAMMAR_H
#define PS_TEXT_GRAMMAR_H

#include "text/tokenizer.h"

/* One model's vocabulary as a matcher needs it, and the grammars compiled lately, with the masks
 * found for them. Any number of threads may share one. */
typedef struct ps_grammars ps_grammars;

/* `end_ids` end a reply, and are allowed only where the grammar is complete or names them. Borrows
 * the tokenizer. */
ps_status ps_grammars_create(const ps_tokenizer *tokenizer, int32_t vocab_size,
                             const int32_t *end_ids, size_t n_end_ids, ps_grammars **grammars,
                             ps_error *error);
/* After all its matchers. */
void ps_grammars_destroy(ps_grammars *grammars);

/* One reply's place in a grammar. One thread at a time may use it. */
typedef struct ps_matcher ps_matcher;

/* Starts at the rule `start`. A grammar that is malformed or past a limit is PS_ERROR_ARGUMENT.
 * Characters match the bytes of tokens that aren't special. <[ID]> matches that token, special or
 * not, and !<[ID]> any other that doesn't end the reply. `starts_text` is as in ps_request: some
 * tokenizers then drop the first token's leading space. */
ps_status ps_matcher_create(ps_grammars *grammars, const char *gbnf, size_t size, const char *start,
                            bool starts_text, ps_matcher **matcher, ps_error *error);
void ps_matcher_destroy(ps_matcher *matcher);

/* Adds the tokens that may come next. Both calls fail when the grammar needs more work or memory
 * than the limits allow, and the second also for a token that isn't allowed. */
ps_status ps_matcher_allow(ps_matcher *matcher, ps_token_set *allowed, ps_error *error);
ps_status ps_matcher_accept(ps_matcher *matcher, int32_t token, ps_error *error);

#endif
