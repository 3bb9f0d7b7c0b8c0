/* POST /v1/embeddings, and llama-server's /embeddings */
#include <openssl/evp.h>

#include "server/json_writer.h"
#include "server/openai/request.h"
#include "server/pooling/pooling.h"

/* ---- The request ---- */

static void read_form(const ps_field *body, ps_exchange *exchange)
{
    static const char *const formats[] = {"float", "base64", NULL};
    static const ps_unsupported_field unsupported[] = {
        {"embed_dtype", "\"float32\""}, {"messages", NULL}, {0}};
    enum { NO_NORM = -1, EUCLIDEAN_NORM = 2 }; /* llama-server's */
    ps_embeddings_state *state = exchange->state;
    ps_task *task = &exchange->task;
    ps_field_refuse(body, unsupported);
    int format = 0;
    ps_field_choice(body, "encoding_format", formats, &format);
    state->is_base64 = format == 1;

    task->vector_size = ps_engine_embedding_size(exchange->service->engine);
    ps_field_integer(body, "dimensions", 1, task->vector_size, &task->vector_size);

    const ps_field norm_field = ps_field_member(body, "embd_normalize");
    int32_t norm = EUCLIDEAN_NORM;
    if (ps_field_saturated(&norm_field, NULL, &norm) && norm != NO_NORM && norm != EUCLIDEAN_NORM)
        ps_field_fail(&norm_field, "must be 2, or -1 to leave the vectors as they are");
    task->normalises = norm == EUCLIDEAN_NORM;
    ps_field_boolean(body, "normalize", &task->normalises);
}

ps_status ps_embeddings_read(ps_exchange *exchange)
{
    const ps_field body = ps_field_of_body(exchange->body, &exchange->fault.error);
    ps_input_reader reader = ps_inputs_start(&body, exchange, /*truncates=*/false);
    read_form(&body, exchange);

    const bool has_content =
        !ps_json_get(body.value, "input") && ps_json_get(body.value, "content");
    const ps_field all = ps_field_member(&body, has_content ? "content" : "input");
    const bool is_list = ps_completion_is_list(all.value);
    const size_t count = is_list ? ps_json_length(all.value) : 1;
    ps_inputs_reserve(&reader, &all, count);
    for (size_t i = 0; i < count && body.error->code == PS_OK; i++) {
        const ps_field input = is_list ? ps_field_item(&all, i) : all;
        if (ps_field_is(&input, json_type_string))
            ps_inputs_add_text(&reader, &input, NULL);
        else
            ps_inputs_add_ids(&reader, &input);
    }
    return body.error->code;
}

ps_status ps_embeddings_read_llama(ps_exchange *exchange)
{
    ps_embeddings_state *state = exchange->state;
    state->is_llama = true;
    return ps_embeddings_read(exchange);
}

/* ---- The reply ---- */

/* Of little-endian float32. A piece is a multiple of 3 bytes, so only the last has padding. */
static void write_base64(ps_buffer *out, const char *key, const float *vector, int32_t size)
{
    enum { PIECE_FLOATS = 3 * 64 };
    unsigned char text[PIECE_FLOATS * sizeof *vector / 3 * 4 + 1];
    ps_write_raw(out, key, "\"");
    for (int32_t i = 0; i < size; i += PIECE_FLOATS) {
        const int n_bytes = PS_MIN(size - i, PIECE_FLOATS) * (int)sizeof *vector;
        const int length = EVP_EncodeBlock(text, (const unsigned char *)(vector + i), n_bytes);
        ps_buffer_append(out, text, length);
    }
    ps_buffer_append_text(out, "\"");
}

static void write_vector(ps_exchange *exchange, const char *key, int32_t index)
{
    const ps_embeddings_state *state = exchange->state;
    const float *vector = exchange->outcome->choices[index].vector;
    if (state->is_base64) {
        write_base64(&exchange->out, key, vector, exchange->task.vector_size);
        return;
    }
    ps_write_array(&exchange->out, key);
    for (int32_t i = 0; i < exchange->task.vector_size; i++)
        ps_write_real(&exchange->out, NULL, vector[i]);
    ps_write_array_end(&exchange->out);
}

static void write_entry(ps_exchange *exchange, int32_t index)
{
    const ps_embeddings_state *state = exchange->state;
    ps_buffer *out = &exchange->out;
    ps_write_object(out, NULL);
    ps_write_integer(out, "index", index);
    if (state->is_llama) {
        ps_write_array(out, "embedding");
        write_vector(exchange, NULL, index);
        ps_write_array_end(out);
    } else {
        ps_write_string(out, "object", "embedding");
        write_vector(exchange, "embedding", index);
    }
    ps_write_object_end(out);
}

/* Writes vectors as they come, since millions of numbers at once would hold up the event loop. */
void ps_embeddings_update(ps_exchange *exchange, const ps_update *update)
{
    (void)update;
    ps_embeddings_state *state = exchange->state;
    const ps_outcome *outcome = exchange->outcome;
    if (exchange->out.size == 0)
        ps_buffer_append_text(&exchange->out,
                              state->is_llama ? "[" : "{\"object\":\"list\",\"data\":[");
    while (state->n_written < outcome->n_choices &&
           outcome->choices[state->n_written].end != PS_END_NONE)
        write_entry(exchange, state->n_written++);
}

void ps_embeddings_end(ps_exchange *exchange)
{
    const ps_embeddings_state *state = exchange->state;
    ps_write_array_end(&exchange->out);
    if (state->is_llama)
        return;
    ps_inputs_write_summary(exchange);
    ps_write_object_end(&exchange->out);
}
