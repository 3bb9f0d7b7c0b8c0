#include "text/schema.h"

#include "text/schema/nodes.h"
#include "text/schema/translate.h"
#include "text/schema/values.h"

ps_schema_counts ps_translate_counts(ps_schema_context *context, const ps_schema_branch *branch,
                                     const char *min_keyword, const char *max_keyword)
{
    const ps_schema_counts counts = ps_branch_counts(branch, min_keyword, max_keyword);
    if (counts.min > PS_SCHEMA_MAX_REPEAT)
        ps_schema_refuse(context, context->place, "\"%s\" is above the limit of %d", min_keyword,
                         PS_SCHEMA_MAX_REPEAT);
    return counts;
}

/* Branches with the same parts share a rule, which is what ends a recursion. */
static int find_branch_rule(ps_schema_context *context, const ps_schema_branch *branch)
{
    const size_t n_parts = branch->parts.count;
    uintptr_t *key = ps_schema_alloc(context, 2 + n_parts, sizeof *key);
    for (size_t i = 0; i < n_parts; i++)
        key[2 + i] = (uintptr_t)branch->parts.items[i];
    key[0] = 1;
    int rule;
    if (ps_rules_create_once(context, key, (2 + n_parts) * sizeof *key, &rule)) {
        if (n_parts)
            context->rules.items[rule].place = branch->parts.items[n_parts - 1];
        PS_SCHEMA_PUSH(context, context->pending, {*branch, rule});
    }
    return rule;
}

int ps_translate_choice(ps_schema_context *context, ps_schema_choice choice)
{
    const int rule = ps_rules_create(context);
    context->rules.items[rule].place = choice.place;
    ps_schema_table seen = {0};
    for (size_t i = 0; i < choice.branches.count; i++) {
        ps_branch_check_rivals(context, &choice.branches.items[i]);
        const int option = find_branch_rule(context, &choice.branches.items[i]);
        const size_t n_seen = seen.keys.count;
        if (ps_schema_intern(context, &seen, &option, sizeof option) == n_seen)
            PS_RULE_ADD(context, rule, PS_RULE, option);
    }
    return rule;
}

/* Appends to the context's text the GBNF for exactly this value. */
static void write_literal(ps_schema_context *context, json_object *value, int space)
{
    ps_buffer *text = &context->text;
    const unsigned type = ps_schema_type_of(value);
    ps_schema_spend(context, 16);
    if (type == PS_TYPE_STRING) {
        ps_translate_literal_string(context, ps_schema_string(value));
    } else if (type == PS_TYPE_ARRAY) {
        ps_buffer_append_text(text, "\"[\" ");
        for (size_t i = 0; i < ps_json_length(value); i++) {
            ps_buffer_printf(text, "%s" PS_RULE, i ? " \",\"" : "", space);
            write_literal(context, json_object_array_get_idx(value, i), space);
        }
        ps_buffer_printf(text, PS_RULE "\"]\"", space);
    } else if (type == PS_TYPE_OBJECT) {
        const char *comma = "";
        ps_buffer_append_text(text, "\"{\" ");
        json_object_object_foreach(value, key, member)
        {
            ps_buffer_printf(text, "%s" PS_RULE, comma, space);
            ps_translate_literal_string(context, ps_slice_of(key));
            ps_buffer_append_text(text, " \":\" \" \"? ");
            write_literal(context, member, space);
            comma = " \",\"";
        }
        ps_buffer_printf(text, PS_RULE "\"}\"", space);
    } else {
        const char *spelling = ps_schema_spelling(context, value);
        ps_schema_spend(context, strlen(spelling));
        ps_buffer_printf(text, "\"%s\"", spelling);
    }
}

static void translate_branch(ps_schema_context *context, const ps_schema_branch *branch, int rule)
{
    ps_schema_values values = {0};
    if (ps_branch_values(context, branch, &values)) {
        for (size_t i = 0; i < values.count; i++) {
            write_literal(context, values.items[i], ps_rules_space(context));
            ps_rules_add(context, rule, ps_schema_take_text(context));
        }
        return;
    }
    const unsigned types = ps_branch_types(branch);
    if (types & PS_TYPE_OBJECT)
        PS_RULE_ADD(context, rule, PS_RULE, ps_translate_object(context, branch));
    if (types & PS_TYPE_ARRAY)
        PS_RULE_ADD(context, rule, PS_RULE, ps_translate_array(context, branch));
    if (types & PS_TYPE_STRING)
        PS_RULE_ADD(context, rule, PS_RULE, ps_translate_string(context, branch, NULL, 0));
    if (types & PS_TYPE_NUMBER)
        PS_RULE_ADD(context, rule, PS_RULE,
                    ps_translate_number(context, branch, types & PS_TYPE_FRACTION));
    if (types & PS_TYPE_BOOLEAN)
        PS_RULE_ADD(context, rule, PS_RULE, ps_rules_shared(context, "\"true\" | \"false\""));
    if (types & PS_TYPE_NULL)
        ps_rules_add(context, rule, "\"null\"");
}

static ps_status translate(ps_schema_context *context, json_object *schema, json_object *document,
                           const char *name, ps_buffer *gbnf)
{
    if (setjmp(context->escape))
        return context->error->code;
    context->document = ps_nodes_root(context, document);
    const ps_schema_choice *choice = ps_schema_expand(context, ps_nodes_root(context, schema));
    const int root = ps_translate_choice(context, *choice);
    for (size_t i = 0; i < context->pending.count; i++) {
        const ps_schema_pending next = context->pending.items[i];
        context->place = context->rules.items[next.rule].place;
        translate_branch(context, &next.branch, next.rule);
    }
    context->place = NULL;
    ps_rules_write(context, root, name, gbnf);
    return PS_OK;
}

ps_status ps_schema_to_gbnf_counting(json_object *schema, json_object *document, const char *name,
                                     size_t *n_steps, ps_buffer *gbnf, ps_error *error)
{
    ps_schema_context context = {.error = error};
    const size_t size = gbnf->size;
    const ps_status status = translate(&context, schema, document, name, gbnf);
    if (status != PS_OK)
        ps_buffer_truncate(gbnf, size);
    *n_steps += context.n_steps + context.arena.total_bytes / 64; /* memory takes time too */
    json_object_put(context.name);
    ps_buffer_free(&context.text);
    ps_arena_free(&context.arena);
    return status;
}

ps_status ps_schema_to_gbnf(json_object *schema, json_object *document, const char *name,
                            ps_buffer *gbnf, ps_error *error)
{
    return ps_schema_to_gbnf_counting(schema, document, name, &(size_t){0}, gbnf, error);
}
