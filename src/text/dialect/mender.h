/* Rewrites what a model meant as JSON, byte by byte, so that the output is always the start of a
 * valid value. It mends raw control characters, unknown escapes, lone surrogates, single quotes,
 * bare keys and words, Python's True, False and None, and commas before a closing bracket. */
#ifndef PS_TEXT_DIALECT_MENDER_H
#define PS_TEXT_DIALECT_MENDER_H

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* JSON's types, as bits. An integer is a number. */
typedef enum {
    PS_JSON_NULL = 1,
    PS_JSON_BOOLEAN = 2,
    PS_JSON_NUMBER = 4,
    PS_JSON_STRING = 8,
    PS_JSON_ARRAY = 16,
    PS_JSON_OBJECT = 32,
    PS_JSON_ANY = 63,
} ps_json_type;

typedef enum {
    PS_MENDER_BEFORE_VALUE,
    PS_MENDER_BEFORE_KEY,
    PS_MENDER_BEFORE_COLON,
    PS_MENDER_AFTER_VALUE,
    PS_MENDER_IN_STRING,
    PS_MENDER_IN_WORD,
    PS_MENDER_DONE,
} ps_mender_state;

/* Less than a request may nest, so that a client can send the arguments back in one. */
enum { PS_MENDER_MAX_DEPTH = PS_JSON_MAX_DEPTH / 2 };

/* Starts as {.out = BUFFER}, and is used until ps_mender_close. */
typedef struct {
    ps_buffer *out;
    ps_mender_state state;
    char closers[PS_MENDER_MAX_DEPTH];
    size_t depth;
    bool owes_comma, in_key, has_mended;
    char quote;      /* that ends the string, or 0 if it has no escapes and the caller ends it */
    char escape[12]; /* held until it is whole, which may take a pair of surrogates */
    size_t escape_size;
    ps_buffer word;
} ps_mender;

/* False, with the byte unread, when it can't come next. */
bool ps_mender_push(ps_mender *mender, char byte);
/* A string that the caller delimits. False when none can come next. */
bool ps_mender_open_string(ps_mender *mender);
void ps_mender_close_string(ps_mender *mender);
/* Writes whatever makes the value whole, and frees what the mender holds. */
void ps_mender_close(ps_mender *mender);

/* Appends text as part of a JSON string. */
void ps_json_escape(ps_buffer *out, ps_slice text);
/* The type of a bare word, which becomes JSON's spelling unless it is PS_JSON_STRING. */
ps_json_type ps_json_read_word(ps_slice *word);

#endif
