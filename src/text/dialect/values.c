#include "text/dialect/values.h"

#include "text/dialect/internal.h"
#include "text/schema.h"

/* ---- Schemas ---- */

/* Bounds the work on a schema whose references go round in a circle. */
enum { MAX_SCHEMA_VISITS = 64 };

bool ps_is_annotation(const char *keyword)
{
    static const char *const annotations[] = {
        "description", "title",    "default", "examples", "deprecated", "readOnly",
        "writeOnly",   "$comment", "$schema", "$id",      "$defs",      "definitions",
    };
    for (size_t i = 0; i < PS_COUNT(annotations); i++)
        if (!strcmp(keyword, annotations[i]))
            return true;
    return !strncmp(keyword, "x-", 2);
}

/* The keywords that aren't annotations. */
static size_t count_keywords(json_object *schema)
{
    size_t count = 0;
    json_object_iter member;
    if (json_object_is_type(schema, json_type_object))
        json_object_object_foreachC(schema, member) count += !ps_is_annotation(member.key);
    return count;
}

/* Allocates nothing, unlike json_pointer_get, so that NULL always means that there is no target. */
static json_object *target_of(json_object *schema, json_object *document)
{
    const char *reference = ps_json_get_string(schema, "$ref");
    if (!reference || reference[0] != '#' || (reference[1] && reference[1] != '/'))
        return NULL;
    json_object *target = document;
    for (const char *pointer = reference + 1; target && *pointer;) {
        char step[1024];
        if (!ps_schema_read_step(&pointer, step, sizeof step))
            return NULL;
        const size_t index = ps_schema_step_index(target, step);
        target = index != SIZE_MAX ? json_object_array_get_idx(target, index)
                                   : ps_json_get(target, step);
    }
    return target;
}

json_object *ps_schema_resolve(json_object *schema, json_object *document)
{
    for (int i = 0; i < MAX_SCHEMA_VISITS && count_keywords(schema) == 1; i++) {
        json_object *target = target_of(schema, document);
        if (!target)
            break;
        schema = target;
    }
    return schema;
}

json_object *ps_schema_of_argument(json_object *document, const char *key)
{
    const json_object *schema = ps_schema_resolve(document, document);
    json_object *own = ps_json_get(ps_json_get(schema, "properties"), key);
    return own ? own : ps_json_get(schema, "additionalProperties");
}

static unsigned types_named(json_object *type)
{
    static const struct {
        const char *name;
        ps_json_type type;
    } types[] = {{"null", PS_JSON_NULL},     {"boolean", PS_JSON_BOOLEAN},
                 {"number", PS_JSON_NUMBER}, {"integer", PS_JSON_NUMBER},
                 {"string", PS_JSON_STRING}, {"array", PS_JSON_ARRAY},
                 {"object", PS_JSON_OBJECT}};
    for (size_t i = 0; json_object_is_type(type, json_type_string) && i < PS_COUNT(types); i++)
        if (!strcmp(json_object_get_string(type), types[i].name))
            return types[i].type;
    return PS_JSON_ANY;
}

static unsigned type_of_value(json_object *value)
{
    static const ps_json_type types[] = {
        [json_type_null] = PS_JSON_NULL,     [json_type_boolean] = PS_JSON_BOOLEAN,
        [json_type_double] = PS_JSON_NUMBER, [json_type_int] = PS_JSON_NUMBER,
        [json_type_object] = PS_JSON_OBJECT, [json_type_array] = PS_JSON_ARRAY,
        [json_type_string] = PS_JSON_STRING,
    };
    return types[json_object_get_type(value)];
}

static unsigned types_of_list(json_object *list, unsigned (*types_of)(json_object *))
{
    unsigned types = 0;
    for (size_t i = 0; i < ps_json_length(list); i++)
        types |= types_of(json_object_array_get_idx(list, i));
    return types ? types : PS_JSON_ANY;
}

static bool names_integer(json_object *type)
{
    for (size_t i = 0; i < ps_json_length(type); i++)
        if (names_integer(json_object_array_get_idx(type, i)))
            return true;
    return json_object_is_type(type, json_type_string) &&
           !strcmp(json_object_get_string(type), "integer");
}

static ps_value_rule visit(json_object *schema, json_object *document, int *n_visits)
{
    if (++*n_visits > MAX_SCHEMA_VISITS)
        return (ps_value_rule){.types = PS_JSON_ANY};
    json_object *type = ps_json_get(schema, "type"), *target = target_of(schema, document);
    json_object *constant = ps_json_get(schema, "const"), *any = ps_json_get(schema, "anyOf");
    ps_value_rule rule = {
        .types = types_named(type) & types_of_list(type, types_named) &
                 types_of_list(ps_json_get(schema, "enum"), type_of_value) &
                 (constant ? type_of_value(constant) : PS_JSON_ANY),
        .is_free =
            count_keywords(schema) == (type || target || any) && !names_integer(type) &&
            (!json_object_is_type(schema, json_type_boolean) || json_object_get_boolean(schema)),
    };
    json_object *branches = any ? any : ps_json_get(schema, "oneOf");
    branches = branches ? branches : ps_json_get(schema, "allOf");
    unsigned types = 0;
    for (size_t i = 0; i < (target ? 1 : ps_json_length(branches)); i++) {
        const ps_value_rule branch =
            visit(target ? target : json_object_array_get_idx(branches, i), document, n_visits);
        types |= branch.types;
        rule.is_free &= branch.is_free;
        if (*n_visits > MAX_SCHEMA_VISITS)
            return (ps_value_rule){.types = rule.types};
    }
    rule.types &= types ? types : PS_JSON_ANY;
    return rule;
}

ps_value_rule ps_value_rule_of(json_object *schema, json_object *document)
{
    int n_visits = 0;
    schema = ps_schema_resolve(schema, document);
    ps_value_rule rule = visit(schema, document, &n_visits);
    json_object *choices = ps_json_get(schema, "enum");
    if (rule.types != PS_JSON_STRING || types_of_list(choices, type_of_value) != PS_JSON_STRING ||
        count_keywords(schema) != (ps_json_get(schema, "type") ? 2 : 1))
        return rule;
    for (size_t i = 0; i < ps_json_length(choices); i++) {
        json_object *choice = json_object_array_get_idx(choices, i);
        /* Every marker that ends a value starts with "<". */
        if (strcspn(json_object_get_string(choice), "<") <
            (size_t)json_object_get_string_len(choice))
            return rule;
    }
    rule.choices = choices;
    return rule;
}

bool ps_value_may_be_raw(const ps_value_rule *rule)
{
    return rule->choices || (rule->is_free && rule->types & PS_JSON_STRING);
}

/* ---- Reading a value ---- */

static void become_string(ps_value_reader *value)
{
    ps_buffer_append_text(value->out, "\"");
    ps_json_escape(value->out, ps_slice_of_buffer(&value->held));
    value->state = PS_VALUE_STRING;
}

static void read_first_byte(ps_value_reader *value, char byte)
{
    const unsigned type = byte == '{' ? PS_JSON_OBJECT : byte == '[' ? PS_JSON_ARRAY : 0;
    if (!(value->types & PS_JSON_STRING) && (type || byte == '"')) {
        value->mender = (ps_mender){.out = value->out};
        value->state = PS_VALUE_JSON;
    } else if (value->types & type) {
        value->state = PS_VALUE_HELD_WHOLE;
    }
}

bool ps_value_push(ps_value_reader *value, char byte)
{
    enum { MAX_WORD_BYTES = 64 }; /* of a number that could also be a string */
    if (value->state == PS_VALUE_HELD && value->held.size == value->n_leading_blanks) {
        if (ps_is_blank(byte))
            value->n_leading_blanks++;
        else
            read_first_byte(value, byte);
    }
    if (value->state == PS_VALUE_HELD &&
        (value->types == PS_JSON_STRING ||
         (value->types & PS_JSON_STRING && value->held.size > MAX_WORD_BYTES)))
        become_string(value);

    if (value->state == PS_VALUE_STRING) {
        ps_json_escape(value->out, (ps_slice){&byte, 1});
    } else if (value->state != PS_VALUE_JSON) {
        ps_buffer_append(&value->held, &byte, 1);
    } else if (value->is_spoiled || !ps_mender_push(&value->mender, byte)) {
        ps_mender_close(&value->mender);
        value->is_spoiled = true;
        return false;
    }
    return true;
}

/* Writes the held text if it is JSON as it stands. */
static bool write_as_json(ps_value_reader *value)
{
    const size_t start = value->out->size;
    ps_mender mender = {.out = value->out};
    size_t at = 0;
    while (at < value->held.size && ps_mender_push(&mender, value->held.data[at]))
        at++;
    ps_mender_close(&mender);
    if (at == value->held.size && !mender.has_mended)
        return true;
    ps_buffer_truncate(value->out, start);
    return false;
}

static bool write_as_word(ps_value_reader *value)
{
    ps_slice word = ps_slice_of_buffer(&value->held);
    const bool may_be_string = value->types & PS_JSON_STRING;
    if (!may_be_string && !value->held.failed) {
        word = ps_slice_cut(word, value->n_leading_blanks, word.size);
        while (word.size && ps_is_blank(word.data[word.size - 1]))
            word.size--;
    }
    const ps_json_type type = ps_json_read_word(&word);
    if (type == PS_JSON_STRING || (may_be_string && !(value->types & type)))
        return false;
    ps_slice_append(value->out, word);
    return true;
}

void ps_value_close(ps_value_reader *value)
{
    if ((value->state == PS_VALUE_HELD && !write_as_word(value)) ||
        (value->state == PS_VALUE_HELD_WHOLE && !write_as_json(value)))
        become_string(value);
    if (value->state == PS_VALUE_STRING)
        ps_buffer_append_text(value->out, "\"");
    if (value->state == PS_VALUE_JSON)
        ps_mender_close(&value->mender);
    value->out->failed |= value->held.failed;
    ps_buffer_free(&value->held);
}
