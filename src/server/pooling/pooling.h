/* The routes that embed and rerank. Readers' errors are sticky: see server/fields.h. */
#ifndef PS_SERVER_POOLING_POOLING_H
#define PS_SERVER_POOLING_POOLING_H

#include "server/fields.h"
#include "server/route.h"

/* Limits on one request. The first is OpenAI's. */
enum { PS_MAX_INPUTS = 2048, PS_MAX_INPUT_TOKENS = 1 << 23 };

/* ---- inputs.c ---- */

/* Gathers a task's inputs. */
typedef struct {
    ps_exchange *exchange;
    ps_input_options options;
    size_t n_tokens;
} ps_input_reader;

/* Reads the fields that both kinds of route take. `truncates` applies unless the request or the
 * settings say otherwise. */
ps_input_reader ps_inputs_start(const ps_field *body, ps_exchange *exchange, bool truncates);
/* Makes room for the inputs of `list`. */
void ps_inputs_reserve(ps_input_reader *reader, const ps_field *list, size_t count);
/* Adds a string, after `query` unless that is NULL. */
void ps_inputs_add_text(ps_input_reader *reader, const ps_field *text, const ps_text *query);
/* Adds a list of ids, as they are. */
void ps_inputs_add_ids(ps_input_reader *reader, const ps_field *list);
/* Writes "model" and "usage". */
void ps_inputs_write_summary(ps_exchange *exchange);

/* ---- embeddings.c ---- */

typedef struct {
    bool is_llama; /* the reply has the shape of llama-server's own route */
    bool is_base64;
    int32_t n_written;
} ps_embeddings_state;

ps_status ps_embeddings_read(ps_exchange *exchange);
ps_status ps_embeddings_read_llama(ps_exchange *exchange);
void ps_embeddings_update(ps_exchange *exchange, const ps_update *update);
void ps_embeddings_end(ps_exchange *exchange);

/* ---- rerank.c ---- */

typedef struct {
    int32_t top_n;
    bool returns_documents;
    ps_text *documents;
    ps_ranked *ranking;
} ps_rerank_state;

ps_status ps_rerank_read(ps_exchange *exchange);
void ps_rerank_end(ps_exchange *exchange);

#endif
