/* The Unigram model: of all ways to cut a piece into tokens, the one with the best total score. */
#include "text/tokenizer/pipeline.h"

ps_status ps_unigram_prepare(ps_tokenizer *tokenizer, ps_error *error)
{
    const double unknown_penalty = 10; /* SentencePiece's */
    ps_unigram *unigram = &tokenizer->unigram;
    double lowest = tokenizer->scores[0];
    for (int32_t id = 1; id < tokenizer->vocabulary.size; id++)
        lowest = PS_MIN(lowest, tokenizer->scores[id]);
    unigram->unknown_score = lowest - unknown_penalty;
    return ps_prefix_index_build(&unigram->index, &tokenizer->vocabulary, error);
}

/* The best way found to cut the text up to one byte offset. */
typedef struct {
    double score;
    int32_t id;    /* of the last token */
    uint32_t size; /* of the last token; 0 while no way is known */
} path;

static void extend(path *from, size_t size, int32_t id, double score)
{
    score += from->score;
    if (!from[size].size || score > from[size].score)
        from[size] = (path){score, id, size};
}

static ps_status find_paths(ps_encoder *encoder, ps_slice text, path *paths)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    const ps_unigram *unigram = &tokenizer->unigram;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        ps_utf8_next(text, &end);
        const ps_slice rest = ps_slice_cut(text, start, text.size);
        bool is_known = false;
        ps_prefix_search search = {0};
        for (int32_t id; (id = ps_prefix_next(&unigram->index, rest, &search)) >= 0;) {
            extend(&paths[start], search.size, id, tokenizer->scores[id]);
            is_known |= search.size == end - start;
        }
        PS_TRY(ps_encoder_pay_for(encoder, &search));
        if (!is_known)
            extend(&paths[start], end - start, tokenizer->unknown_id, unigram->unknown_score);
        if (paths[end].id < 0)
            return ps_encoder_refuse(encoder, ps_slice_cut(text, start, end));
    }
    return PS_OK;
}

/* Moves each token of the best path from where it ends to where it starts. */
static void reverse_best_path(path *paths, size_t end)
{
    for (path token = paths[end]; end;) {
        end -= token.size;
        const path earlier = paths[end];
        paths[end] = token;
        token = earlier;
    }
}

static void emit_unknown_run(ps_encoder *encoder, ps_slice run)
{
    const ps_tokenizer *tokenizer = encoder->tokenizer;
    const int32_t id = ps_vocabulary_find(&tokenizer->vocabulary, run);
    if (id < 0 && ps_tokenizer_has_bytes(tokenizer, run))
        for (size_t i = 0; i < run.size; i++)
            ps_encoder_emit(encoder, tokenizer->byte_ids[(unsigned char)run.data[i]]);
    else
        ps_encoder_emit(encoder, id < 0 ? tokenizer->unknown_id : id);
}

ps_status ps_unigram_encode(ps_encoder *encoder, ps_slice text)
{
    const size_t paths_bytes = (text.size + 1) * sizeof(path);
    if (!ps_array_reserve(&encoder->scratch, &encoder->scratch_capacity, paths_bytes, 1))
        return PS_FAIL_MEMORY(encoder->error);
    path *paths = memset(encoder->scratch, 0, paths_bytes);
    PS_TRY(find_paths(encoder, text, paths));
    reverse_best_path(paths, text.size);
    for (size_t at = 0; at < text.size;) {
        const size_t start = at;
        while (at < text.size && paths[at].id == encoder->tokenizer->unknown_id)
            at += paths[at].size;
        if (at > start) {
            emit_unknown_run(encoder, ps_slice_cut(text, start, at));
        } else {
            ps_encoder_emit(encoder, paths[at].id);
            at += paths[at].size;
        }
    }
    return PS_OK;
}
