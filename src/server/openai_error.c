#include "server/openai_error.h"

#include <string.h>

#include "server/json_writer.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789_"

/* llama-server's, which for the common causes are also OpenAI's. */
static const char *type_of(const ps_fault *fault)
{
    if (fault->error.code == PS_ERROR_CONTEXT)
        return "exceed_context_size_error";
    const int status = ps_fault_status(fault);
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 501:
        return "not_supported_error";
    case 503:
        return "unavailable_error";
    default:
        return status < 500 ? "invalid_request_error" : "server_error";
    }
}

/* The size of the field's name that the message starts with, or 0. */
static size_t param_size(const char *message, const json_object *body)
{
    char first_word[64] = "";
    memcpy(first_word, message, PS_MIN(strspn(message, NAME_CHARACTERS), sizeof first_word - 1));
    const size_t size = strcspn(message, " :");
    const bool is_field = json_object_object_get_ex(body, first_word, NULL) ||
                          !strcmp(message + size, " is required");
    return is_field ? size : 0;
}

static void write_error(ps_exchange *exchange)
{
    const ps_fault *fault = &exchange->fault;
    const char *message = fault->error.message;
    ps_buffer *out = &exchange->out;
    ps_write_object(out, "error");
    ps_write_string(out, "message", message);
    ps_write_string(out, "type", type_of(fault));
    const size_t size = ps_fault_status(fault) == 400 ? param_size(message, exchange->body) : 0;
    if (size > 0)
        ps_write_text(out, "param", message, size);
    else
        ps_write_raw(out, "param", "null");
    if (fault->error.code == PS_ERROR_CONTEXT) {
        ps_write_string(out, "code", "context_length_exceeded");
        ps_write_integer(out, "n_prompt_tokens", fault->n_prompt);
        ps_write_integer(out, "n_ctx", fault->n_context);
    } else {
        ps_write_integer(out, "code", ps_fault_status(fault));
    }
    ps_write_object_end(out);
}

int ps_openai_refuse(ps_exchange *exchange)
{
    ps_write_object(&exchange->out, NULL);
    write_error(exchange);
    ps_write_object_end(&exchange->out);
    return ps_fault_status(&exchange->fault);
}

void ps_openai_abort(ps_exchange *exchange)
{
    ps_write_frame(&exchange->out, NULL);
    write_error(exchange);
    ps_write_frame_end(&exchange->out);
}
