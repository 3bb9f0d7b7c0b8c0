/* POST /v1/rerank */
#include "server/json_writer.h"
#include "server/pooling/pooling.h"

/* The query is tokenised with each document, so its copies count. */
enum { MAX_QUERY_BYTES = 32 << 20 };

static ps_text read_query(const ps_field *body, size_t n_documents)
{
    const ps_field field = ps_field_member(body, "query");
    ps_text query = {0};
    if (ps_field_require(&field) && ps_field_text(&field, NULL, &query) && query.size == 0)
        ps_field_fail(&field, "is empty");
    if (query.size * n_documents > MAX_QUERY_BYTES)
        ps_field_fail(&field, "has %zu bytes, which times %zu documents pass the limit of %d MiB",
                      query.size, n_documents, MAX_QUERY_BYTES >> 20);
    return query;
}

ps_status ps_rerank_read(ps_exchange *exchange)
{
    ps_rerank_state *state = exchange->state;
    ps_task *task = &exchange->task;
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    ps_input_reader reader = ps_inputs_start(&body, exchange, /*truncates=*/true);
    task->vector_size = 1;
    state->returns_documents = true;
    ps_field_boolean(&body, "return_documents", &state->returns_documents);
    ps_field_integer(&body, "top_n", 0, INT32_MAX, &state->top_n);

    const ps_field documents = ps_field_member(&body, "documents");
    const size_t count = ps_field_length(&documents);
    ps_inputs_reserve(&reader, &documents, count);
    const ps_text query = read_query(&body, count);
    PS_TRY(body.error->code);
    state->documents = ps_arena_alloc(&task->memory, count, sizeof *state->documents);
    state->ranking = ps_arena_alloc(&task->memory, count, sizeof *state->ranking);
    if (!state->documents || !state->ranking)
        return PS_FAIL_MEMORY(body.error);
    for (size_t i = 0; i < count && body.error->code == PS_OK; i++) {
        const ps_field item = ps_field_item(&documents, i);
        const ps_field text =
            ps_field_is(&item, json_type_object) ? ps_field_member(&item, "text") : item;
        ps_field_text(&text, NULL, &state->documents[i]);
        ps_inputs_add_text(&reader, &text, &query);
    }
    return body.error->code;
}

static void write_result(ps_buffer *out, const ps_rerank_state *state, ps_ranked result)
{
    ps_write_object(out, NULL);
    ps_write_integer(out, "index", (int64_t)result.index);
    ps_write_real(out, "relevance_score", result.score);
    if (state->returns_documents) {
        const ps_text *document = &state->documents[result.index];
        ps_write_object(out, "document");
        ps_write_text(out, "text", document->text, document->size);
        ps_write_object_end(out);
    }
    ps_write_object_end(out);
}

void ps_rerank_end(ps_exchange *exchange)
{
    const ps_rerank_state *state = exchange->state;
    const int32_t count = exchange->outcome->n_choices;
    for (int32_t i = 0; i < count; i++)
        state->ranking[i] = (ps_ranked){i, exchange->outcome->choices[i].vector[0]};
    ps_ranked_sort(state->ranking, count);

    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_write_string(out, "id", exchange->id);
    ps_write_string(out, "object", "list");
    ps_write_array(out, "results");
    for (int32_t i = 0; i < (state->top_n ? PS_MIN(state->top_n, count) : count); i++)
        write_result(out, state, state->ranking[i]);
    ps_write_array_end(out);
    ps_inputs_write_summary(exchange);
    ps_write_object_end(out);
}
