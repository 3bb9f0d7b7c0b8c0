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

/* The next byte of a URI's fragment, or 0 at its end. */
static char read_byte(const char **text)
{
    const char *at = *text;
    if (at[0] != '%' || !isxdigit((unsigned char)at[1]) || !isxdigit((unsigned char)at[2])) {
        *text += at[0] != '\0';
        return at[0];
    }
    *text += 3;
    const long byte = strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
    return (char)(byte ? byte : 0xFF); /* no key has a zero */
}

bool ps_schema_read_step(const char **pointer, char *step, size_t size)
{
    read_byte(pointer);
    for (size_t i = 0; i < size; i++) {
        const char *next = *pointer;
        step[i] = read_byte(&next);
        if (!step[i] || step[i] == '/') {
            step[i] = '\0';
            return true;
        }
        *pointer = next;
        const char escaped = read_byte(&next);
        if (step[i] == '~' && (escaped == '0' || escaped == '1')) {
            step[i] = "~/"[escaped - '0'];
            *pointer = next;
        }
    }
    return false;
}

size_t ps_schema_step_index(const json_object *container, const char *step)
{
    const bool is_index = ps_json_length(container) && *step && !step[strspn(step, "0123456789")];
    return is_index ? strtoull(step, NULL, 10) : SIZE_MAX;
}

ps_schema_node *ps_nodes_follow(ps_schema_context *context, const ps_schema_node *schema)
{
    const char *reference = ps_json_get_string(schema->json, "$ref");
    if (!reference)
        return NULL;
    if (reference[0] != '#' || (reference[1] && reference[1] != '/'))
        ps_schema_refuse(context, schema, "\"$ref\" must be \"#\" or start with \"#/\"");
    ps_schema_node *at = find_base(context, schema);
    const size_t size = strlen(reference);
    char *step = ps_schema_alloc(context, size, 1);
    for (const char *pointer = reference + 1; at && *pointer;) {
        ps_schema_read_step(&pointer, step, size);
        const size_t index = ps_schema_step_index(at->json, step);
        at = index != SIZE_MAX ? ps_nodes_item(context, at, index)
                               : ps_nodes_member(context, at, step);
    }
    if (!at)
        ps_schema_refuse(context, schema, "\"$ref\" points to nothing: %s",
                         size < 300 ? reference : "#/...");
    return at;
}
