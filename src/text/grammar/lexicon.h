/* A model's tokens, arranged so that a mask is quick to find. Immutable once built.
 *
 * Most tokens are a few characters of one alphabet, such as the letters or what a JSON string may
 * hold unescaped. Where a grammar takes any n characters of an alphabet, a ready set gives all such
 * tokens at once. Elsewhere they are tried in a trie. */
#ifndef PS_TEXT_GRAMMAR_LEXICON_H
#define PS_TEXT_GRAMMAR_LEXICON_H

#include "text/tokenizer.h"
#include "text/tokenizer/unicode.h"

enum { PS_N_ALPHABETS = 5, PS_ALPHABET_MAX_CHARACTERS = 32 };

/* A trie is an array of these, each node before its descendants. */
typedef struct {
    uint32_t byte : 8, depth : 24; /* the depth is 0 for a token's first byte */
    uint32_t end;                  /* the first node that is no descendant */
    int32_t token;                 /* that ends here, or -1 */
} ps_trie_node;

typedef struct {
    ps_trie_node *nodes;
    size_t n_nodes, capacity;
} ps_trie;

/* The bytes that tokens give at one place in a text. Special and end tokens give none. */
typedef struct {
    ps_buffer bytes;
    size_t *offsets; /* [vocab_size + 1] */
    /* A token is in the trie of the first alphabet that spells it, or else in the last trie. */
    ps_trie tries[PS_N_ALPHABETS + 1];
    /* [PS_N_ALPHABETS, PS_ALPHABET_MAX_CHARACTERS + 1, n_words]: those of at most n characters */
    ps_token_set *by_length;
    ps_token_set *silent; /* text tokens that give no bytes here */
} ps_spellings;

typedef struct {
    const ps_tokenizer *tokenizer;
    int32_t vocab_size;
    size_t n_words;       /* in a set of tokens */
    size_t longest_bytes; /* of a token */
    ps_token_set *ends;
    ps_token_set *ordinary; /* the others that have bytes, special or not */
    ps_spellings middle, first;
    bool first_differs; /* if not, `first` is unused */
} ps_lexicon;

/* The caller frees the lexicon, whatever the result. */
ps_status ps_lexicon_build(ps_lexicon *lexicon, const ps_tokenizer *tokenizer, int32_t vocab_size,
                           const int32_t *end_ids, size_t n_end_ids, ps_error *error);
void ps_lexicon_free(ps_lexicon *lexicon);

/* Reads an alphabet's characters byte by byte. The place is 0 between characters, and -1 after a
 * byte that doesn't belong. */
int ps_alphabet_step(int alphabet, int place, unsigned char byte);

static inline ps_slice ps_spelling_of(const ps_spellings *spellings, int32_t token)
{
    return ps_slice_cut(ps_slice_of_buffer(&spellings->bytes), spellings->offsets[token],
                        spellings->offsets[token + 1]);
}

static inline ps_token_set *ps_spellings_up_to(const ps_spellings *spellings, size_t n_words,
                                               int alphabet, int n_characters)
{
    return spellings->by_length +
           (alphabet * (PS_ALPHABET_MAX_CHARACTERS + 1) + n_characters) * n_words;
}

static inline bool ps_tokens_have(const ps_token_set *set, uint32_t token)
{
    return set[token / 32] >> token % 32 & 1;
}

static inline void ps_tokens_add(ps_token_set *set, uint32_t token)
{
    set[token / 32] |= 1u << token % 32;
}

void ps_tokens_add_all(ps_token_set *restrict set, const ps_token_set *restrict more,
                       size_t n_words);

#endif
