/* Renders chat templates for the Python tests, a request on each line of standard input:
 *   {"folder": MODEL, "variables": {...}}   through chat.h
 *   {"source": TEMPLATE, "variables": {...}}   through jinja.h
 * Each gets one line: {"text": ...}, {"error": ..., "code": ...}, or {} for no template. */
#include <stdio.h>
#include <stdlib.h>

#include "text/chat.h"
#include "text/jinja/jinja.h"

static ps_status render_source(json_object *source, json_object *variables, ps_buffer *text,
                               ps_error *error)
{
    ps_jinja *jinja;
    PS_TRY(ps_jinja_create(json_object_get_string(source),
                           (size_t)json_object_get_string_len(source), &jinja, error));
    json_object *defaults = json_object_new_object();
    const ps_status status = ps_jinja_render(jinja, defaults, variables, text, error);
    json_object_put(defaults);
    ps_jinja_destroy(jinja);
    return status;
}

static ps_status render_folder(const char *folder, json_object *variables, ps_buffer *text,
                               ps_error *error)
{
    ps_chat_template *chat;
    PS_TRY(ps_chat_template_load(folder, &chat, error));
    const ps_status status = chat ? ps_chat_template_render(chat, variables, text, error) : PS_OK;
    ps_chat_template_destroy(chat);
    return status;
}

static void answer(const char *line, size_t size)
{
    json_object *request, *reply = json_object_new_object();
    ps_buffer text = {0};
    ps_error error;
    ps_status status = ps_json_parse(line, size, &request, &error);
    json_object *variables = ps_json_get(request, "variables");
    const char *folder = ps_json_get_string(request, "folder");
    if (status == PS_OK)
        status = folder ? render_folder(folder, variables, &text, &error)
                        : render_source(ps_json_get(request, "source"), variables, &text, &error);
    if (status != PS_OK) {
        json_object_object_add(reply, "error", json_object_new_string(error.message));
        json_object_object_add(reply, "code", json_object_new_int(status));
    }
    if (text.data)
        json_object_object_add(reply, "text",
                               json_object_new_string_len(text.data, (int)text.size));
    puts(ps_json_text(reply));
    fflush(stdout);
    json_object_put(request);
    json_object_put(reply);
    ps_buffer_free(&text);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;)
        answer(line, (size_t)size - 1);
    free(line);
    return 0;
}
