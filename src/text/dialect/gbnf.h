/* Pieces of GBNF for the grammar of a reply. */
#ifndef PS_TEXT_DIALECT_GBNF_H
#define PS_TEXT_DIALECT_GBNF_H

#include "text/dialect/internal.h"

typedef struct {
    const ps_dialect *dialect;
    const ps_conversation *conversation;
    ps_buffer *out;
    size_t *n_steps; /* spent on the tools' schemas so far */
} ps_gbnf_writer;

/* Each of these appends a space and then a sequence. */

/* Exactly this text. */
void ps_gbnf_text(ps_buffer *out, ps_slice text);
/* A form's markers, which may be NULL. Those that are one token must be written as that token. */
void ps_gbnf_markers(const ps_gbnf_writer *writer, const char *markers);
/* Any text that doesn't hold `stop`, whose first character comes only once in it. */
void ps_gbnf_text_without(ps_buffer *out, const char *stop);

/* Appends the rule PS_CALLS_RULE for the calls that the conversation allows. */
#define PS_CALLS_RULE "penstock-calls"
ps_status ps_gbnf_calls(const ps_gbnf_writer *writer, ps_error *error);

#endif
