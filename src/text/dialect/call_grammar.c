/* The grammar of calls whose arguments keep to their tool's schema. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "text/dialect/gbnf.h"
#include "text/dialect/values.h"
#include "text/grammar/network.h"
#include "text/schema.h"

#define RAW_RULE "penstock-raw"
#define ARGUMENTS_RULE "penstock-arguments-%zu" /* by tool */
#define PAIR_RULE "penstock-pair-%zu-%zu"       /* by tool and argument */
#define LATER_RULE "penstock-later-%zu-%zu"     /* that argument and those after it */

enum { MAX_PAIRS = 1000, MAX_STEPS = 5 * PS_SCHEMA_MAX_STEPS };

typedef struct {
    const char *key;
    bool is_required;
} pair;

/* ---- The limits that all schemas share ---- */

static ps_status check_limits(const ps_gbnf_writer *writer, ps_error *error)
{
    if (*writer->n_steps > MAX_STEPS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the tools' schemas are too complex: the limit is %d steps for all",
                       MAX_STEPS);
    if (writer->out->size > PS_GRAMMAR_MAX_BYTES)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the tools' schemas are too large: the limit is %d MiB of grammar for all",
                       PS_GRAMMAR_MAX_BYTES >> 20);
    return PS_OK;
}

/* The steps that it takes to read all of a value. */
static size_t reading_steps(json_object *value)
{
    size_t n_steps = 8 + (size_t)json_object_get_string_len(value) / 16;
    for (size_t i = 0; i < ps_json_length(value); i++)
        n_steps += reading_steps(json_object_array_get_idx(value, i));
    json_object_iter member;
    if (json_object_is_type(value, json_type_object))
        json_object_object_foreachC(value, member)
        {
            n_steps += strlen(member.key) / 16 + reading_steps(member.val);
        }
    return n_steps;
}

/* ---- Arguments as one JSON object ---- */

static ps_status write_json_arguments(const ps_gbnf_writer *writer, size_t tool,
                                      json_object *schema, ps_error *error)
{
    char name[64];
    snprintf(name, sizeof name, ARGUMENTS_RULE, tool);
    json_object *typed = schema ? ps_json_copy(schema) : json_object_new_object();
    const ps_status status =
        ps_json_add(typed, "type", json_object_new_string("object"))
            ? ps_schema_to_gbnf_counting(typed, typed, name, writer->n_steps, writer->out, error)
            : PS_FAIL_MEMORY(error);
    json_object_put(typed);
    return status;
}

/* ---- Arguments one by one ---- */

static ps_status write_key(const ps_gbnf_writer *writer, const char *key, ps_error *error)
{
    const ps_slice text = ps_slice_of(key);
    bool fits = text.size && text.size <= PS_NAME_MAX_BYTES && !strpbrk(key, "<>\"");
    for (size_t i = 0; i < text.size; i++)
        fits &= (unsigned char)key[i] >= ' ';
    if (!fits)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "this model's calls can't have an argument named '%.100s'", key);
    /* Where no marker opens a key, it stands in a JSON object and some bytes would end it. */
    const bool needs_quotes = !writer->dialect->calls->pairs->open && strpbrk(key, " ,:[]{}'");
    ps_buffer quoted = {0};
    ps_buffer_append_text(&quoted, "\"");
    ps_json_escape(&quoted, text);
    ps_buffer_append_text(&quoted, "\"");
    ps_gbnf_markers(writer, writer->dialect->calls->pairs->open);
    ps_gbnf_text(writer->out, needs_quotes ? ps_slice_of_buffer(&quoted) : text);
    writer->out->failed |= quoted.failed;
    ps_buffer_free(&quoted);
    return PS_OK;
}

/* One of `choices`, or without them any string. */
static void write_raw_string(const ps_gbnf_writer *writer, json_object *choices)
{
    const ps_pair_form *form = writer->dialect->calls->pairs;
    ps_gbnf_markers(writer, form->string_open);
    ps_buffer_append_text(writer->out, choices ? " (" : " (" RAW_RULE);
    for (size_t i = 0; i < ps_json_length(choices); i++) {
        ps_buffer_append_text(writer->out, i ? " |" : "");
        ps_gbnf_text(writer->out,
                     ps_slice_of(json_object_get_string(json_object_array_get_idx(choices, i))));
    }
    ps_buffer_append_text(writer->out, ")");
    ps_gbnf_markers(writer, form->string_close);
}

static ps_status write_value_rule(const ps_gbnf_writer *writer, const char *name,
                                  json_object *schema, json_object *document, ps_error *error)
{
    json_object *anything = json_object_new_object();
    const ps_status status =
        anything ? ps_schema_to_gbnf_counting(schema ? schema : anything, document, name,
                                              writer->n_steps, writer->out, error)
                 : PS_FAIL_MEMORY(error);
    json_object_put(anything);
    return status;
}

static ps_status write_pair(const ps_gbnf_writer *writer, size_t tool, size_t index,
                            const char *key, json_object *document, ps_error *error)
{
    const ps_pair_form *form = writer->dialect->calls->pairs;
    json_object *schema = ps_schema_of_argument(document, key);
    const ps_value_rule rule = ps_value_rule_of(schema, document);
    /* The parser takes a string in quotes as JSON only in a forced call. */
    const bool is_raw =
        ps_value_may_be_raw(&rule) || (form->is_typed_by_schema && rule.types & PS_JSON_STRING &&
                                       !ps_calls_are_forced(writer->conversation));
    const bool is_json = !is_raw || (!form->is_typed_by_schema && rule.types != PS_JSON_STRING);
    char value[64];
    snprintf(value, sizeof value, "penstock-value-%zu-%zu", tool, index);
    if (is_json && write_value_rule(writer, value, schema, document, error) != PS_OK)
        return ps_error_prefix(error, "%.100s", key);

    ps_buffer_printf(writer->out, PAIR_RULE " ::=", tool, index);
    PS_TRY(write_key(writer, key, error));
    ps_buffer_append_text(writer->out, " (");
    if (is_raw)
        write_raw_string(writer, rule.choices);
    if (is_json) {
        /* Templates that print values as Python does have taught models its spelling. */
        const bool is_pythonic = rule.is_free && rule.types == PS_JSON_BOOLEAN;
        ps_buffer_append_text(writer->out, is_raw ? " |" : "");
        ps_gbnf_markers(writer, form->value_open);
        ps_buffer_printf(writer->out, " (%s%s)", value,
                         is_pythonic && form->has_newlines ? " | \"True\" | \"False\"" : "");
        ps_gbnf_markers(writer, form->value_close);
    }
    ps_buffer_append_text(writer->out, ")\n");
    return PS_OK;
}

/* The pairs come in their order, and any that isn't required may be left out. */
static void write_order(const ps_gbnf_writer *writer, size_t tool, const pair *pairs,
                        size_t n_pairs)
{
    for (size_t i = 1; i < n_pairs; i++) {
        ps_buffer_printf(writer->out, LATER_RULE " ::= (", tool, i);
        ps_gbnf_markers(writer, writer->dialect->calls->pairs->between);
        ps_buffer_printf(writer->out, " " PAIR_RULE ")%s", tool, i,
                         pairs[i].is_required ? "" : "?");
        if (i + 1 < n_pairs)
            ps_buffer_printf(writer->out, " " LATER_RULE, tool, i + 1);
        ps_buffer_append_text(writer->out, "\n");
    }
    ps_buffer_printf(writer->out, ARGUMENTS_RULE " ::=", tool);
    bool may_be_empty = true;
    for (size_t first = 0; first < n_pairs && may_be_empty; first++) {
        ps_buffer_printf(writer->out, " " PAIR_RULE, tool, first);
        if (first + 1 < n_pairs)
            ps_buffer_printf(writer->out, " " LATER_RULE, tool, first + 1);
        may_be_empty = !pairs[first].is_required;
        ps_buffer_append_text(writer->out, may_be_empty ? " |" : "");
    }
    ps_buffer_append_text(writer->out, may_be_empty ? " \"\"\n" : "\n");
}

static void write_any_pairs(const ps_gbnf_writer *writer, size_t tool)
{
    const ps_pair_form *form = writer->dialect->calls->pairs;
    ps_buffer_printf(writer->out, PAIR_RULE " ::=", tool, (size_t)0);
    ps_gbnf_markers(writer, form->open);
    ps_buffer_append_text(writer->out, " [a-zA-Z0-9_]{1,64}");
    write_raw_string(writer, NULL);
    ps_buffer_printf(writer->out, "\n" ARGUMENTS_RULE " ::= (" PAIR_RULE " (", tool, tool,
                     (size_t)0);
    ps_gbnf_markers(writer, form->between);
    ps_buffer_printf(writer->out, " " PAIR_RULE ")*)?\n", tool, (size_t)0);
}

static ps_status check_keywords(json_object *schema, ps_error *error)
{
    static const struct {
        const char *name;
        json_type type;
    } known[] = {{"type", json_type_string},
                 {"properties", json_type_object},
                 {"required", json_type_array},
                 {"additionalProperties", json_type_boolean},
                 {"additionalProperties", json_type_object}};
    if (!json_object_is_type(schema, json_type_object))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "$ref must point to an object");
    json_object_iter member;
    json_object_object_foreachC(schema, member)
    {
        bool is_known = !member.val || ps_is_annotation(member.key);
        for (size_t i = 0; i < PS_COUNT(known); i++)
            is_known |= !strcmp(member.key, known[i].name) &&
                        json_object_is_type(member.val, known[i].type);
        if (!is_known)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "this '%.100s' can't be enforced at the top of this model's arguments",
                           member.key);
    }
    return PS_OK;
}

static ps_status add_pair(pair *pairs, size_t *n_pairs, pair added, ps_error *error)
{
    size_t at = 0;
    while (at < *n_pairs && strcmp(pairs[at].key, added.key) != 0)
        at++;
    if (at == MAX_PAIRS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "more than %d properties", MAX_PAIRS);
    pairs[at] = added;
    *n_pairs += at == *n_pairs;
    return PS_OK;
}

static ps_status list_pairs(json_object *schema, pair *pairs, size_t *n_pairs, ps_error *error)
{
    json_object *properties = ps_json_get(schema, "properties");
    json_object_iter member;
    if (properties)
        json_object_object_foreachC(properties, member)
        {
            PS_TRY(add_pair(pairs, n_pairs, (pair){member.key, false}, error));
        }
    json_object *required = ps_json_get(schema, "required");
    for (size_t i = 0; i < ps_json_length(required); i++) {
        json_object *key = json_object_array_get_idx(required, i);
        if (!json_object_is_type(key, json_type_string))
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "required must be a list of strings");
        PS_TRY(add_pair(pairs, n_pairs, (pair){json_object_get_string(key), true}, error));
    }
    return PS_OK;
}

static int compare_keys(const void *a, const void *b)
{
    return strcasecmp(((const pair *)a)->key, ((const pair *)b)->key);
}

static ps_status write_pairs(const ps_gbnf_writer *writer, size_t tool, json_object *document,
                             ps_error *error)
{
    json_object *schema = ps_schema_resolve(document, document);
    pair pairs[MAX_PAIRS];
    size_t n_pairs = 0;
    if (document)
        PS_TRY(check_keywords(schema, error));
    PS_TRY(list_pairs(schema, pairs, &n_pairs, error));
    const ps_value_rule other = ps_value_rule_of(ps_schema_of_argument(document, ""), document);
    if (!n_pairs && !ps_json_get(schema, "properties") && other.is_free &&
        other.types & PS_JSON_STRING) {
        write_any_pairs(writer, tool);
        return PS_OK;
    }
    if (writer->dialect->calls->pairs->is_sorted)
        qsort(pairs, n_pairs, sizeof *pairs, compare_keys);
    const size_t steps_per_pair = reading_steps(document); /* each may refer to all of it */
    for (size_t i = 0; i < n_pairs; i++) {
        *writer->n_steps += steps_per_pair;
        PS_TRY(check_limits(writer, error));
        PS_TRY(write_pair(writer, tool, i, pairs[i].key, document, error));
    }
    write_order(writer, tool, pairs, n_pairs);
    return PS_OK;
}

/* ---- Calls ---- */

static ps_status write_arguments(const ps_gbnf_writer *writer, size_t tool, json_object *schema,
                                 ps_error *error)
{
    const size_t start = writer->out->size;
    ps_status status = schema ? check_limits(writer, error) : PS_OK;
    if (status == PS_OK)
        status = (writer->dialect->calls->pairs ? write_pairs : write_json_arguments)(
            writer, tool, schema, error);
    if (status != PS_ERROR_ARGUMENT || !schema || ps_calls_are_forced(writer->conversation))
        return status;
    /* A call that the model chooses to make was never promised to keep to its schema. */
    ps_buffer_truncate(writer->out, start);
    return write_arguments(writer, tool, NULL, error);
}

static bool may_be_called(const ps_conversation *conversation, size_t tool)
{
    return conversation->tool_choice != PS_TOOLS_NAMED ||
           !strcmp(ps_json_get_string(ps_tool_at(conversation, tool), "name"),
                   conversation->tool_name);
}

static void write_id(const ps_gbnf_writer *writer)
{
    ps_gbnf_markers(writer, writer->dialect->calls->id_open);
    ps_buffer_printf(writer->out, " [a-zA-Z0-9]{%d}", PS_SHORT_ID_SIZE);
    ps_gbnf_markers(writer, writer->dialect->calls->id_close);
}

static void write_call(const ps_gbnf_writer *writer)
{
    const ps_call_form *form = writer->dialect->calls;
    ps_buffer_append_text(writer->out, "penstock-call ::=");
    ps_gbnf_markers(writer, form->open);
    const char *joint = " (";
    for (size_t i = 0; i < ps_json_length(writer->conversation->tools); i++) {
        if (!may_be_called(writer->conversation, i))
            continue;
        ps_buffer_append_text(writer->out, joint);
        joint = " |";
        ps_gbnf_text(writer->out,
                     ps_slice_of(ps_json_get_string(ps_tool_at(writer->conversation, i), "name")));
        if (form->id_open && !form->id_follows_arguments)
            write_id(writer);
        ps_gbnf_markers(writer, form->name_end);
        ps_buffer_printf(writer->out, " " ARGUMENTS_RULE, i);
    }
    ps_buffer_append_text(writer->out, ")");
    if (form->id_follows_arguments) {
        ps_buffer_append_text(writer->out, " (");
        write_id(writer);
        ps_buffer_append_text(writer->out, ")?");
    }
    ps_gbnf_markers(writer, form->close);
    ps_buffer_append_text(writer->out, "\n");
}

ps_status ps_gbnf_calls(const ps_gbnf_writer *writer, ps_error *error)
{
    const ps_conversation *conversation = writer->conversation;
    const ps_call_form *form = writer->dialect->calls;
    for (size_t i = 0; i < ps_json_length(conversation->tools); i++) {
        json_object *schema = ps_json_get(ps_tool_at(conversation, i), "parameters");
        if (may_be_called(conversation, i) && write_arguments(writer, i, schema, error) != PS_OK)
            return ps_error_prefix(error, "tools[%zu].function.parameters", i);
    }
    if (form->pairs) {
        ps_buffer_append_text(writer->out, RAW_RULE " ::=");
        ps_gbnf_text_without(writer->out, form->pairs->string_stop);
        ps_buffer_append_text(writer->out, "\n");
    }
    write_call(writer);

    ps_buffer_append_text(writer->out, PS_CALLS_RULE " ::=");
    ps_gbnf_markers(writer, form->calls_open);
    ps_buffer_append_text(writer->out, " penstock-call");
    /* Naming a tool asks for one call of it. */
    if (!form->is_single && !conversation->one_call_at_most &&
        conversation->tool_choice != PS_TOOLS_NAMED) {
        ps_buffer_append_text(writer->out, " (");
        ps_gbnf_markers(writer, form->between);
        ps_buffer_append_text(writer->out, " penstock-call)*");
    }
    ps_gbnf_markers(writer, form->calls_close);
    ps_buffer_append_text(writer->out, " \"\\n\"?\n");
    return PS_OK;
}
