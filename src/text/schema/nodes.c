#include "text/schema/nodes.h"

#include <ctype.h>
#include <stdlib.h>

static ps_schema_node *find(ps_schema_context *context, json_object *json,
                            const ps_schema_node *parent, const char *key)
{
    const void *identity[] = {json, json ? NULL : parent};
    const size_t number =
        ps_schema_intern(context, &context->node_table, identity, sizeof identity);
    if (number == context->nodes.count) {
        ps_schema_node *node = ps_schema_alloc(context, 1, sizeof *node);
        *node = (ps_schema_node){
            .json = json, .parent = parent, .key = ps_schema_format(context, "%s", key)};
        PS_SCHEMA_PUSH(context, context->nodes, node);
    }
    return context->nodes.items[number];
}

ps_schema_node *ps_nodes_root(ps_schema_context *context, json_object *json)
{
    return find(context, json, NULL, "");
}

ps_schema_node *ps_nodes_member(ps_schema_context *context, const ps_schema_node *parent,
                                const char *key)
{
    json_object *member;
    ps_schema_spend(context, 1 + strlen(key) / 8);
    if (!parent || !json_object_object_get_ex(parent->json, key, &member))
        return NULL;
    return find(context, member, parent, key);
}

ps_schema_node *ps_nodes_keyword(ps_schema_context *context, const ps_schema_node *parent,
                                 const char *key)
{
    ps_schema_node *member = ps_nodes_member(context, parent, key);
    return member && member->json ? member : NULL;
}

ps_schema_node *ps_nodes_item(ps_schema_context *context, const ps_schema_node *parent,
                              size_t index)
{
    if (!parent || index >= ps_json_length(parent->json))
        return NULL;
    return find(context, json_object_array_get_idx(parent->json, index), parent,
                ps_schema_format(context, "%zu", index));
}

/* The document, or the nearest schema inside it that has an "$id" of its own. */
static ps_schema_node *find_base(ps_schema_context *context, const ps_schema_node *schema)
{
    for (; schema->parent; schema = schema->parent) {
        const char *id = ps_json_get_string(schema->json, "$id");
        ps_schema_spend(context, 1);
        if (id && *id && *id != '#')
            return ps_nodes_root(context, schema->json);
    }
    return context->document;
}

static const char *decode_percents(ps_schema_context *context, const char *text)
{
    for (; *text; text++) {
        char byte = *text;
        if (byte == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            byte = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        ps_buffer_append(&context->text, byte ? &byte : "\xFF", 1); /* no key has a zero */
    }
    return ps_schema_take_text(context);
}

/* Takes one "/STEP" from a JSON pointer. */
static const char *take_step(ps_schema_context *context, const char **pointer)
{
    const char *at = *pointer + 1;
    for (; *at && *at != '/'; at++) {
        const bool is_escape = at[0] == '~' && (at[1] == '0' || at[1] == '1');
        ps_buffer_append(&context->text, is_escape ? &"~/"[*++at - '0'] : at, 1);
    }
    *pointer = at;
    return ps_schema_take_text(context);
}

ps_schema_node *ps_nodes_follow(ps_schema_context *context, const ps_schema_node *schema)
{
    const char *reference = ps_json_get_string(schema->json, "$ref");
    if (!reference)
        return NULL;
    if (reference[0] != '#' || (reference[1] && reference[1] != '/'))
        ps_schema_refuse(context, schema, "\"$ref\" must be \"#\" or start with \"#/\"");
    ps_schema_node *at = find_base(context, schema);
    for (const char *pointer = decode_percents(context, reference + 1); at && *pointer;) {
        const char *step = take_step(context, &pointer);
        const bool is_index =
            ps_json_length(at->json) && *step && !step[strspn(step, "0123456789")];
        at = is_index ? ps_nodes_item(context, at, strtoull(step, NULL, 10))
                      : ps_nodes_member(context, at, step);
    }
    if (!at)
        ps_schema_refuse(context, schema, "\"$ref\" points to nothing: %s",
                         strlen(reference) < 300 ? reference : "#/...");
    return at;
}
