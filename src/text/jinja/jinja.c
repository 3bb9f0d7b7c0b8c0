#include "text/jinja/jinja.h"

#include <stdlib.h>

#include "text/jinja/interpreter.h"

struct ps_jinja {
    ps_arena arena;
    const jinja_node *statements;
};

typedef struct {
    const char *source;
    size_t size;
    ps_jinja *jinja;
} parse_job;

static void parse(jinja_context *c, void *data)
{
    const parse_job *job = data;
    if (job->size > PS_JINJA_MAX_SOURCE_BYTES)
        ps_jinja_fail(c, "past the limit of %d MiB for a template",
                      PS_JINJA_MAX_SOURCE_BYTES >> 20);
    job->jinja->statements = ps_jinja_parse(c, ps_jinja_tokenize(c, job->source, job->size));
}

ps_status ps_jinja_create(const char *source, size_t size, ps_jinja **jinja, ps_error *error)
{
    *jinja = calloc(1, sizeof **jinja);
    if (!*jinja)
        return PS_FAIL_MEMORY(error);
    jinja_context c = {.error = error, .fault_code = PS_ERROR_FORMAT};
    const ps_status status = ps_jinja_guard(&c, parse, &(parse_job){source, size, *jinja});
    ps_buffer_free(&c.text);
    (*jinja)->arena = c.arena;
    if (status != PS_OK) {
        ps_jinja_destroy(*jinja);
        *jinja = NULL;
    }
    return status;
}

void ps_jinja_destroy(ps_jinja *jinja)
{
    if (jinja)
        ps_arena_free(&jinja->arena);
    free(jinja);
}

typedef struct {
    const ps_jinja *jinja;
    json_object *defaults, *variables;
} render_job;

static void add_variables(jinja_context *c, json_object *object)
{
    const jinja_value added = ps_jinja_from_json(c, object);
    if (added.type != J_DICT)
        ps_jinja_fail_type(c, added, "an object of variables");
    for (size_t i = 0; i < added.dict->size; i++)
        ps_jinja_set(c, c->variables, added.dict->entries[i].key, added.dict->entries[i].value);
}

static void render(jinja_context *c, void *data)
{
    const render_job *job = data;
    c->variables = ps_jinja_dict(c, J_DICT).dict;
    add_variables(c, job->defaults);
    add_variables(c, job->variables);
    ps_jinja_execute(c, ps_jinja_open_scope(c, NULL), job->jinja->statements);
}

ps_status ps_jinja_render(const ps_jinja *jinja, json_object *defaults, json_object *variables,
                          ps_buffer *output, ps_error *error)
{
    jinja_context c = {.error = error, .fault_code = PS_ERROR_ARGUMENT};
    ps_status status = ps_jinja_guard(&c, render, &(render_job){jinja, defaults, variables});
    if (status == PS_OK)
        ps_buffer_append(output, c.text.data, c.text.size);
    if (status == PS_OK && output->failed)
        status = PS_FAIL_MEMORY(error);
    ps_buffer_free(&c.text);
    ps_arena_free(&c.arena);
    return status;
}
