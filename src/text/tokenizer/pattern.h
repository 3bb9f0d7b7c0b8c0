/* Finding a literal string or a regular expression in UTF-8 text. */
#ifndef PS_TEXT_TOKENIZER_PATTERN_H
#define PS_TEXT_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "text/tokenizer/budget.h"
#include "text/tokenizer/unicode.h"

/* The members of a character class that holds Unicode's word characters. */
#define PS_WORD_CLASS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\x{200C}\\x{200D}"

/* A regular expression, any one character of a class, or else a literal that is borrowed and not
 * empty. Immutable. */
typedef struct {
    pcre2_code *regex;
    size_t step_cost; /* more than 1 where trying a single item may take long */
    bool has_back_references;
    bool (*has)(int32_t code);
    ps_slice literal;
} ps_pattern;

/* Tokenizers' expressions are written for Oniguruma. Syntax that PCRE2 would take to mean
 * something else is refused. */
ps_status ps_pattern_compile(ps_pattern *pattern, ps_slice expression, ps_error *error);
void ps_pattern_free(ps_pattern *pattern);

/* One thread's walk over the matches in a text. Starts as {0} and can be started many times. */
typedef struct {
    bool found;
    size_t start, end; /* of the match; both the text's size when none was found */

    const ps_pattern *pattern;
    ps_slice subject;
    ps_budget *budget;
    size_t step_cost, last_position; /* of the regular expression in this subject */
    ps_buffer with_stand_ins;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} ps_search;

/* The search pays from `budget`, and fails when that is spent. */
ps_status ps_search_start(ps_search *search, const ps_pattern *pattern, ps_slice text,
                          ps_budget *budget, ps_error *error);
/* Moves to the next match, from the left and without overlaps. */
ps_status ps_search_next(ps_search *search, ps_error *error);
void ps_search_free(ps_search *search);

#endif
