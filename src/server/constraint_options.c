/* The fields that constrain an answer, in each peer's form. */
#include <string.h>

#include "server/options.h"

/* Notes the outermost member that `field` lies in as the task's one constraint. */
static bool claim(const ps_field *field, ps_task *task)
{
    while (field->parent->parent)
        field = field->parent;
    if (task->constraint_field)
        return ps_field_fail(field, "can't be combined with %s", task->constraint_field);
    task->constraint_field = field->key;
    return field->error->code == PS_OK;
}

static void parse_schema(const ps_field *field, ps_text text, ps_task *task)
{
    json_object *schema;
    ps_error error;
    const ps_status status = ps_json_parse(text.text, text.size, &schema, &error);
    if (status == PS_ERROR_MEMORY)
        ps_field_allocated(field, NULL);
    else if (status != PS_OK)
        ps_field_fail(field, "has %s", error.message);
    else if (!schema)
        ps_field_fail(field, "must be a JSON Schema");
    else
        task->schema = ps_field_allocated(field, ps_task_keep(task, schema));
}

static void ask_for_any_object(const ps_field *field, ps_task *task)
{
    static const char schema[] = "{\"type\": \"object\"}";
    if (claim(field, task))
        parse_schema(field, (ps_text){schema, sizeof schema - 1}, task);
}

/* vLLM also takes a schema as a string of JSON. */
static void read_schema(const ps_field *schema, ps_task *task)
{
    ps_text text;
    if (!schema->value || !claim(schema, task))
        return;
    if (ps_field_is(schema, json_type_string) && ps_field_text(schema, NULL, &text))
        parse_schema(schema, text, task);
    else if (ps_field_is(schema, json_type_object) || ps_field_is(schema, json_type_boolean))
        task->schema = schema->value;
    else
        ps_field_fail(schema, "must be a JSON Schema");
}

static void read_grammar(const ps_field *grammar, ps_task *task)
{
    ps_text text;
    if (ps_field_text(grammar, NULL, &text) && text.size > 0 && claim(grammar, task))
        task->grammar = text;
}

static void append_literal(ps_buffer *gbnf, ps_text text)
{
    ps_buffer_append_text(gbnf, "\"");
    for (size_t i = 0; i < text.size; i++) {
        const unsigned char byte = text.text[i];
        if (byte < ' ' || byte == '"' || byte == '\\')
            ps_buffer_printf(gbnf, "\\x%02x", byte);
        else
            ps_buffer_append(gbnf, &byte, 1);
    }
    ps_buffer_append_text(gbnf, "\"");
}

/* The answer is one of a list of strings. */
static void read_choices(const ps_field *choices, ps_task *task)
{
    if (!choices->value || !claim(choices, task))
        return;
    if (ps_field_length(choices) == 0)
        ps_field_fail(choices, "must not be empty");
    ps_buffer gbnf = {0};
    for (size_t i = 0; i < ps_field_length(choices); i++) {
        const ps_field choice = ps_field_item(choices, i);
        ps_text text;
        ps_buffer_append_text(&gbnf, i == 0 ? "root ::= " : " | ");
        if (ps_field_require(&choice) && ps_field_text(&choice, NULL, &text))
            append_literal(&gbnf, text);
    }
    if (choices->error->code == PS_OK) {
        char *copy = gbnf.failed ? NULL : ps_arena_copy(&task->memory, gbnf.data, gbnf.size);
        task->grammar = (ps_text){ps_field_allocated(choices, copy), gbnf.size};
    }
    ps_buffer_free(&gbnf);
}

void ps_options_read_format(const ps_field *format, ps_task *task)
{
    enum { TEXT, OBJECT, SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    int type = TEXT;
    const ps_field type_field = ps_field_member(format, "type");
    if (ps_field_is(format, json_type_object) && json_object_object_length(format->value) > 0)
        ps_field_require(&type_field);
    if (!ps_field_choice(&type_field, NULL, types, &type) || type == TEXT)
        return;
    const ps_field wrapper = ps_field_member(format, "json_schema");
    const ps_field schema = ps_field_member(wrapper.value ? &wrapper : format, "schema");
    if (type == OBJECT && !schema.value)
        ask_for_any_object(format, task);
    else if (ps_field_require(&schema))
        read_schema(&schema, task);
}

void ps_options_read_constraints(const ps_field *body, ps_task *task)
{
    static const ps_unsupported_field unsupported_guides[] = {
        {"guided_regex", NULL}, {"guided_whitespace_pattern", NULL}, {"structural_tag", NULL}, {0}};
    static const ps_unsupported_field unsupported_outputs[] = {
        {"regex", NULL}, {"whitespace_pattern", NULL}, {"structural_tag", NULL}, {0}};
    const ps_field outputs = ps_field_member(body, "structured_outputs");
    ps_field_refuse(body, unsupported_guides);
    ps_field_refuse(&outputs, unsupported_outputs);

    const struct {
        const ps_field *parent;
        const char *key;
        void (*read)(const ps_field *field, ps_task *task);
    } forms[] = {
        {body, "grammar", read_grammar},        {body, "json_schema", read_schema},
        {body, "guided_grammar", read_grammar}, {body, "guided_json", read_schema},
        {body, "guided_choice", read_choices},  {&outputs, "grammar", read_grammar},
        {&outputs, "json", read_schema},        {&outputs, "choice", read_choices},
    };
    for (size_t i = 0; i < PS_COUNT(forms); i++) {
        const ps_field field = ps_field_member(forms[i].parent, forms[i].key);
        forms[i].read(&field, task);
    }
    bool wants_object;
    if (ps_field_boolean(&outputs, "json_object", &wants_object) && wants_object)
        ask_for_any_object(&outputs, task);
}
