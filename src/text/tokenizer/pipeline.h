/* A tokenizer as plain data, and the stages that run it. A reader of a file format (read_json.c,
 * read_gguf.c) fills in the data; the stages know nothing of files.
 *
 *   text -> added tokens -> normalizers -> normalized added tokens -> pre-tokenizers -> model
 *   ids -> decoders -> text
 */
#ifndef PS_TEXT_TOKENIZER_PIPELINE_H
#define PS_TEXT_TOKENIZER_PIPELINE_H

#include "text/tokenizer.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/vocabulary.h"

enum { PS_TOKENIZER_MAX_STEPS = 32 }; /* in each stage */

typedef struct {
    enum {
        PS_NORMALIZE_FORM,
        PS_NORMALIZE_LOWERCASE,
        PS_NORMALIZE_STRIP,
        PS_NORMALIZE_PREPEND,
        PS_NORMALIZE_REPLACE,
        PS_NORMALIZE_CHARACTER_MAP,
        PS_NORMALIZE_CLEAN, /* BERT's, as is the next */
        PS_NORMALIZE_SPACE_IDEOGRAPHS,
    } kind;
    bool compose, compatible; /* FORM */
    bool left, right;         /* STRIP */
    ps_pattern pattern;       /* REPLACE */
    ps_slice content;         /* PREPEND, REPLACE; the replacements of CHARACTER_MAP */
    ps_slice trie;            /* CHARACTER_MAP */
    bool takes_longest;       /* CHARACTER_MAP: as SentencePiece does, and not by graphemes */
} ps_normalizer;

/* What a split does with its pattern's matches. */
typedef enum {
    PS_SPLIT_REMOVED,
    PS_SPLIT_ISOLATED,
    PS_SPLIT_MERGED_WITH_PREVIOUS,
    PS_SPLIT_MERGED_WITH_NEXT,
    PS_SPLIT_CONTIGUOUS,
} ps_split_behavior;

typedef enum { PS_PREPEND_ALWAYS, PS_PREPEND_FIRST, PS_PREPEND_NEVER } ps_prepend_scheme;

typedef struct {
    enum {
        PS_PRETOKENIZE_SPLIT,
        PS_PRETOKENIZE_MARK_SPACES, /* spaces become `mark`, which may also be put first */
        PS_PRETOKENIZE_BYTE_LEVEL,  /* each byte becomes a printable character */
    } kind;
    ps_pattern pattern; /* SPLIT */
    ps_split_behavior behavior;
    bool invert;
    ps_slice mark; /* MARK_SPACES */
    ps_prepend_scheme prepend;
} ps_pretokenizer;

typedef struct {
    enum {
        PS_DECODE_REPLACE,       /* in each token, `from` becomes `to` */
        PS_DECODE_SPACE_BETWEEN, /* a space before later tokens, or they lose a leading `from` */
        PS_DECODE_BYTE_FALLBACK, /* a run of <0xNN> tokens becomes text */
        PS_DECODE_BYTE_LEVEL,    /* characters become the bytes that they stand for */
        PS_DECODE_STRIP,         /* the whole text loses up to `count` leading `from` */
    } kind;
    ps_slice from, to;
    bool drop_in_first; /* REPLACE: in a text's first token, `from` becomes nothing */
    size_t count;
} ps_decoder;

typedef struct {
    int32_t left, right, merged;
} ps_merge;

typedef struct {
    ps_merge *merges; /* [n_merges], the first to apply first */
    size_t n_merges, capacity;
    bool fuse_unknown;
    bool ignore_merges;   /* a piece that is a token is used whole */
    bool merges_by_score; /* no list: any two that spell a token merge, the best score first */
    /* Made by ps_bpe_prepare: */
    uint32_t *slots; /* [n_slots], a hash table of rank + 1 by pair */
    size_t n_slots;
    uint64_t seed; /* of its hash */
    int32_t character_ids[PS_BYTE_LEVEL_CODES];
} ps_bpe;

/* Made by ps_unigram_prepare. */
typedef struct {
    double unknown_score;
    ps_prefix_index index;
} ps_unigram;

typedef struct {
    ps_slice prefix; /* of the tokens that don't start a word */
    size_t max_word_characters;
    size_t max_token_bytes; /* made by ps_wordpiece_prepare */
} ps_wordpiece;

/* The special tokens around one text, or around and between two. */
typedef struct {
    ps_buffer gaps[3];   /* int32_t: before the first text, after it, and after the second */
    size_t n_closing;    /* how many of gaps[1] still have the first text's type id */
    bool is_one_segment; /* the second text has that type id too */
    bool is_unusual;     /* the file's form is one that this can't express */
} ps_frame;

typedef struct {
    int32_t id;
    bool special, normalized, single_word, strip_left, strip_right;
} ps_added_token;

/* The ids in these vocabularies are indexes into `tokens`. */
typedef struct {
    ps_added_token *tokens; /* [spellings.size] */
    size_t capacity;
    ps_vocabulary spellings;
    bool are_plain_text; /* so that decoders mustn't take them for marks or bytes */
    /* Made by ps_added_prepare: */
    ps_vocabulary raw, normalized; /* what to look for before and after normalizing */
    ps_prefix_index raw_index, normalized_index;
    int32_t *by_id; /* [the tokenizer's size], index + 1 */
    ps_pattern word_character;
} ps_added_tokens;

struct ps_tokenizer {
    ps_arena arena; /* what the steps' slices point to */
    ps_added_tokens added;
    ps_normalizer normalizers[PS_TOKENIZER_MAX_STEPS];
    ps_pretokenizer pretokenizers[PS_TOKENIZER_MAX_STEPS];
    ps_decoder decoders[PS_TOKENIZER_MAX_STEPS];
    size_t n_normalizers, n_pretokenizers, n_decoders;
    ps_frame single, pair;
    ps_buffer stop_ids; /* int32_t */

    enum { PS_TOKENIZER_BPE, PS_TOKENIZER_UNIGRAM, PS_TOKENIZER_WORDPIECE } model;
    ps_vocabulary vocabulary;
    double *scores; /* by id, for Unigram and merges_by_score */
    size_t scores_capacity;
    ps_bpe bpe;
    ps_unigram unigram;
    ps_wordpiece wordpiece;
    int32_t unknown_id; /* or -1 */
    bool drop_unknown;  /* without an unknown_id, skip such characters rather than fail */
    bool byte_fallback;

    /* Made when the reader is done: */
    int32_t size;
    int32_t byte_ids[256]; /* of <0xNN>, or -1 */
};

/* The state of one call to encode. */
typedef struct {
    const ps_tokenizer *tokenizer;
    ps_error *error;
    ps_budget budget;
    ps_buffer ids; /* int32_t */
    ps_search word_search;
    ps_search searches[PS_TOKENIZER_MAX_STEPS]; /* one of each for every pre-tokenizer */
    ps_buffer rewritten[PS_TOKENIZER_MAX_STEPS];
    char *scratch; /* the model's, for one piece */
    size_t scratch_capacity;
} ps_encoder;

/* Part of the text on its way through the stages. */
typedef struct {
    ps_slice text;
    bool is_first; /* it begins with the first character of the text as it was given */
} ps_piece;

static inline ps_piece ps_piece_cut(ps_piece piece, size_t start, size_t end)
{
    return (ps_piece){ps_slice_cut(piece.text, start, end), piece.is_first && start == 0};
}

static inline void ps_encoder_emit(ps_encoder *encoder, int32_t id)
{
    ps_buffer_append(&encoder->ids, &id, sizeof id);
}

static inline ps_status ps_encoder_spend(ps_encoder *encoder, size_t n_steps)
{
    return ps_budget_spend(&encoder->budget, n_steps, encoder->error);
}

/* After work that ps_budget_take may have cut short. */
static inline ps_status ps_encoder_check_budget(ps_encoder *encoder)
{
    return ps_encoder_spend(encoder, 0);
}

/* Each byte that a prefix search has matched took two binary searches. */
static inline ps_status ps_encoder_pay_for(ps_encoder *encoder, const ps_prefix_search *search)
{
    return ps_encoder_spend(encoder, 4 * search->size);
}

/* Whether every byte of `text` has a <0xNN> token that the model may use. */
bool ps_tokenizer_has_bytes(const ps_tokenizer *tokenizer, ps_slice text);
/* The error for text that has no token, in a model without an unknown token. */
ps_status ps_encoder_refuse(ps_encoder *encoder, ps_slice text);

/* read_json.c. A zero byte follows the text. */
ps_status ps_tokenizer_read_json(ps_tokenizer *tokenizer, ps_slice text, ps_error *error);

/* read_gguf.c. Its messages name the file. */
ps_status ps_tokenizer_read_gguf(ps_tokenizer *tokenizer, const char *path, ps_error *error);

/* added.c. A spelling that is added again keeps its id and takes the new flags. */
ps_status ps_added_add(ps_added_tokens *added, ps_slice spelling, ps_added_token token,
                       ps_error *error);
ps_status ps_added_prepare(ps_tokenizer *tokenizer, ps_error *error);
void ps_added_free(ps_added_tokens *added);
/* Runs all the stages from the added tokens to the model. */
ps_status ps_added_encode(ps_encoder *encoder, ps_slice text);

/* normalize.c. The piece may come to point into `storage`, which the caller frees. */
ps_status ps_normalize(const ps_tokenizer *tokenizer, ps_piece *piece, ps_buffer *storage,
                       ps_budget *budget, ps_error *error);
/* Makes a CHARACTER_MAP step from SentencePiece's precompiled map, which it borrows. */
ps_status ps_normalizer_set_map(ps_normalizer *step, ps_slice map, ps_error *error);

/* pretokenize.c. Cuts up normalized text and hands each piece to the model. */
ps_status ps_pretokenize(ps_encoder *encoder, ps_piece piece);

/* bpe.c. `joined` is the two tokens' text, of which the first `left_size` bytes are the left's. */
ps_status ps_bpe_add_merge(ps_tokenizer *tokenizer, ps_slice joined, size_t left_size,
                           ps_error *error);
ps_status ps_bpe_prepare(ps_tokenizer *tokenizer, ps_error *error);
ps_status ps_bpe_encode(ps_encoder *encoder, ps_slice text);

/* unigram.c */
ps_status ps_unigram_prepare(ps_tokenizer *tokenizer, ps_error *error);
ps_status ps_unigram_encode(ps_encoder *encoder, ps_slice text);

/* wordpiece.c */
void ps_wordpiece_prepare(ps_tokenizer *tokenizer);
ps_status ps_wordpiece_encode(ps_encoder *encoder, ps_slice text);

#endif
