/* Summing a job's notes, on the HTTP thread. */
#include <stdlib.h>
#include <string.h>

#include "server/random_id.h"
#include "server/runner/job.h"

static bool add_piece(ps_choice *choice, ps_piece_kind kind, const char *text, size_t size)
{
    const ps_piece_kind block_kind = kind == PS_PIECE_ARGUMENTS ? PS_PIECE_CALL : kind;
    if (kind == PS_PIECE_CALL || choice->n_blocks == 0 ||
        choice->blocks[choice->n_blocks - 1].kind != block_kind) {
        if (!ps_array_reserve(&choice->blocks, &choice->blocks_capacity, choice->n_blocks + 1,
                              sizeof *choice->blocks))
            return false;
        choice->blocks[choice->n_blocks++] = (ps_block){.kind = block_kind};
    }
    ps_block *block = &choice->blocks[choice->n_blocks - 1];
    if (kind == PS_PIECE_CALL) {
        block->name = strndup(text, size);
        block->call_index = choice->n_calls++;
        ps_random_id(block->id, sizeof block->id);
    }
    ps_buffer_append(&block->text, text, kind == PS_PIECE_CALL ? 0 : size);
    return !block->text.failed && (block->name || block_kind != PS_PIECE_CALL);
}

static bool add_pieces(ps_choice *choice, const ps_note *note)
{
    ps_piece_head head;
    for (size_t at = 0; at < note->pieces_size; at += sizeof head + head.size) {
        memcpy(&head, note->pieces + at, sizeof head);
        if (!add_piece(choice, head.kind, note->pieces + at + sizeof head, head.size))
            return false;
    }
    return true;
}

static bool add_token(ps_outcome *outcome, ps_choice *choice, const ps_note *note)
{
    ps_scored_token token = note->token;
    const size_t top_bytes = token.n_top * sizeof *token.top;
    token.top = top_bytes ? (const ps_token_logprob *)ps_arena_copy(
                                &outcome->memory, (const char *)token.top, top_bytes)
                          : NULL;
    if ((top_bytes && !token.top) || !ps_array_reserve(&choice->tokens, &choice->tokens_capacity,
                                                       choice->n_tokens + 1, sizeof token))
        return false;
    choice->tokens[choice->n_tokens++] = token;
    choice->n_reasoning_tokens += note->is_reasoning;
    outcome->n_reasoning_tokens += note->is_reasoning;
    outcome->n_generated++;
    return true;
}

/* Lists what the blocks have gained since there were `n_old`, the last with `old_size` bytes. */
static size_t list_deltas(const ps_choice *choice, size_t n_old, size_t old_size, ps_delta *deltas)
{
    size_t n_deltas = 0;
    for (size_t i = n_old ? n_old - 1 : 0; i < choice->n_blocks; i++) {
        const ps_buffer *text = &choice->blocks[i].text;
        const bool opens = i >= n_old;
        const size_t start = opens ? 0 : old_size;
        if (opens || text->size > start)
            deltas[n_deltas++] = (ps_delta){i, opens, {text->data + start, text->size - start}};
    }
    return n_deltas;
}

void ps_outcome_start(ps_outcome *outcome, int32_t n_replies, const ps_note *note)
{
    ps_choice *choice = &outcome->choices[note->choice];
    if (note->choice % n_replies == 0)
        outcome->n_cached += note->n_cached - choice->n_cached;
    choice->n_cached = note->n_cached;
    choice->n_drafted = note->n_drafted;
    choice->n_drafts_accepted = note->n_drafts_accepted;
    choice->slot = note->slot;
}

bool ps_outcome_add(ps_outcome *outcome, int32_t n_replies, const ps_note *note, ps_delta **deltas,
                    size_t *deltas_capacity, ps_update *update)
{
    ps_choice *choice = &outcome->choices[note->choice];
    const size_t n_old = choice->n_blocks;
    const size_t old_size = n_old ? choice->blocks[n_old - 1].text.size : 0;
    *update = (ps_update){.choice = note->choice,
                          .is_first = choice->n_tokens == 0,
                          .has_token = note->token.id >= 0};
    if ((update->has_token && !add_token(outcome, choice, note)) || !add_pieces(choice, note) ||
        !ps_array_reserve(deltas, deltas_capacity, choice->n_blocks - n_old + 1, sizeof **deltas))
        return false;
    update->deltas = *deltas;
    update->n_deltas = list_deltas(choice, n_old, old_size, *deltas);

    ps_outcome_start(outcome, n_replies, note);
    if (update->is_first)
        choice->prompt_seconds = note->time - note->start_time;
    choice->reply_seconds = note->time - note->start_time - choice->prompt_seconds;
    choice->end = note->end == PS_END_TOKEN && choice->n_calls ? PS_END_CALLS : note->end;
    choice->stop = note->stop;
    return true;
}

void ps_outcome_free(ps_outcome *outcome)
{
    for (int32_t i = 0; i < outcome->n_choices; i++) {
        ps_choice *choice = &outcome->choices[i];
        for (size_t block = 0; block < choice->n_blocks; block++) {
            ps_buffer_free(&choice->blocks[block].text);
            free(choice->blocks[block].name);
        }
        free(choice->blocks);
        free(choice->tokens);
    }
    free(outcome->choices);
    ps_arena_free(&outcome->memory);
}
