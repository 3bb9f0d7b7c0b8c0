/* What a GGUF file's short keys say about its tokenizer, with the values that llama.cpp assumes
 * for those that it lacks. */
#ifndef PS_TEXT_TOKENIZER_GGUF_KEYS_H
#define PS_TEXT_TOKENIZER_GGUF_KEYS_H

#include "format/gguf.h"

#define PS_GGUF_TOKENIZER(key) "tokenizer.ggml." key

typedef enum {
    PS_GGUF_BYTE_LEVEL_BPE,
    PS_GGUF_SENTENCEPIECE_BPE,
    PS_GGUF_WORDPIECE,
    PS_GGUF_UNIGRAM,
} ps_gguf_model;

/* How byte-level BPE cuts text into words. A file names one, but doesn't hold it. */
typedef struct {
    const char *names;       /* each between spaces */
    const char *patterns[7]; /* each cuts the pieces of the one before; ends with NULL */
    bool ignore_merges, adds_bos;
} ps_gguf_splitting;

typedef struct {
    ps_gguf_model model;
    const ps_gguf_splitting *splitting; /* of byte-level BPE */
    ps_gguf_list tokens;                /* at least one */
    /* Each is the id of one of the tokens, or -1: */
    int32_t bos, eos, end_of_turn, end_of_message, unknown, separator;
    bool adds_bos, adds_eos, adds_separator;
} ps_gguf_keys;

/* Its messages name the file. */
ps_status ps_gguf_read_keys(const ps_gguf *gguf, ps_gguf_keys *keys, ps_error *error);
/* Empty for an id of -1. It walks the list. */
ps_gguf_string ps_gguf_spelling(const ps_gguf_keys *keys, int32_t id);

/* gguf_splitting.c. NULL for a name that isn't known. */
const ps_gguf_splitting *ps_gguf_find_splitting(const char *name);

#endif
