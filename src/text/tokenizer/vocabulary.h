/* Strings with ids, looked up by id, by text, or as prefixes of a text. */
#ifndef PS_TEXT_TOKENIZER_VOCABULARY_H
#define PS_TEXT_TOKENIZER_VOCABULARY_H

#include "text/tokenizer/unicode.h"

enum { PS_VOCABULARY_MAX_SIZE = 1 << 22, PS_TOKEN_MAX_BYTES = 1 << 16 };

/* Starts as {0}. Slices of it last until the next ps_vocabulary_add. */
typedef struct {
    ps_buffer bytes;
    struct ps_vocabulary_span *spans; /* [size], by id */
    size_t capacity;
    int32_t size;   /* one more than the largest id */
    int32_t count;  /* of the ids that have a token */
    int32_t *slots; /* [n_slots], a hash table of id + 1 */
    size_t n_slots;
    uint64_t seed; /* of its hash */
} ps_vocabulary;

/* Makes room for `count` tokens in all. False without memory. */
bool ps_vocabulary_reserve(ps_vocabulary *vocabulary, size_t count);
/* Ids come in any order, each once. Of two ids with the same text, the later is found. */
ps_status ps_vocabulary_add(ps_vocabulary *vocabulary, ps_slice token, int64_t id, ps_error *error);
/* -1 when there is none. */
int32_t ps_vocabulary_find(const ps_vocabulary *vocabulary, ps_slice token);
/* The data is NULL when the id has no token. */
ps_slice ps_vocabulary_token(const ps_vocabulary *vocabulary, int32_t id);
void ps_vocabulary_free(ps_vocabulary *vocabulary);

/* A finished vocabulary in the order of its bytes, which serves as a trie without the nodes. */
typedef struct {
    const ps_vocabulary *vocabulary;
    int32_t *ids;
    uint32_t starts[257]; /* where the tokens with each first byte start in `ids` */
} ps_prefix_index;

ps_status ps_prefix_index_build(ps_prefix_index *index, const ps_vocabulary *vocabulary,
                                ps_error *error);
void ps_prefix_index_free(ps_prefix_index *index);

/* A search for the tokens that one text starts with. Starts as {0}. */
typedef struct {
    size_t size;        /* bytes matched */
    uint32_t low, high; /* the tokens that start with those bytes */
} ps_prefix_search;

/* The id of the next longer such token, whose size is then `search->size`, or -1 at the end. */
int32_t ps_prefix_next(const ps_prefix_index *index, ps_slice text, ps_prefix_search *search);

#endif
