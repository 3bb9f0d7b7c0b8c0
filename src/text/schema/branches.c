#include "text/schema/branches.h"

#include "text/schema/nodes.h"

static ps_schema_choice anything(ps_schema_context *context)
{
    ps_schema_choice choice = {.place = context->place};
    PS_SCHEMA_PUSH(context, choice.branches, {.types.allowed = PS_TYPE_ANY});
    return choice;
}

/* Without repeats, so that a recursive schema has only so many different branches. */
static ps_schema_nodes join(ps_schema_context *context, ps_schema_nodes a, ps_schema_nodes b)
{
    if (!a.count || !b.count)
        return a.count ? a : b;
    ps_schema_spend(context, a.count * b.count);
    ps_schema_nodes both = a;
    both.capacity = both.count; /* a push then copies */
    for (size_t j = 0; j < b.count; j++) {
        size_t i = 0;
        while (i < a.count && a.items[i] != b.items[j])
            i++;
        if (i == a.count)
            PS_SCHEMA_PUSH(context, both, b.items[j]);
    }
    return both;
}

static ps_schema_choice intersect(ps_schema_context *context, const ps_schema_choice *a,
                                  const ps_schema_choice *b)
{
    ps_schema_choice both = {.place = b->place};
    ps_schema_spend(context, a->branches.count * b->branches.count);
    for (size_t i = 0; i < a->branches.count; i++)
        for (size_t j = 0; j < b->branches.count; j++) {
            const ps_schema_branch *x = &a->branches.items[i], *y = &b->branches.items[j];
            const ps_schema_types types = {x->types.allowed & y->types.allowed,
                                           x->types.implied | y->types.implied,
                                           x->types.is_stated || y->types.is_stated};
            if (types.allowed)
                PS_SCHEMA_PUSH(context, both.branches,
                               {join(context, x->parts, y->parts),
                                join(context, x->rivals, y->rivals), types});
        }
    return both;
}

/* Makes `choice` also obey `schema`, if there is one. */
static void narrow(ps_schema_context *context, ps_schema_choice *choice, ps_schema_node *schema)
{
    if (schema)
        *choice = intersect(context, choice, ps_schema_expand(context, schema));
}

static void narrow_to_options(ps_schema_context *context, ps_schema_choice *choice,
                              const ps_schema_node *list, bool is_exclusive)
{
    if (!list)
        return;
    ps_schema_nodes options = {0};
    for (size_t i = 0; i < ps_json_length(list->json); i++)
        PS_SCHEMA_PUSH(context, options, ps_nodes_item(context, list, i));
    ps_schema_choice either = {.place = list};
    for (size_t i = 0; i < options.count; i++) {
        ps_schema_nodes rivals = {0};
        for (size_t j = 0; is_exclusive && j < options.count; j++)
            if (j != i)
                PS_SCHEMA_PUSH(context, rivals, options.items[j]);
        const ps_schema_choice *option = ps_schema_expand(context, options.items[i]);
        for (size_t j = 0; j < option->branches.count; j++) {
            ps_schema_branch branch = option->branches.items[j];
            branch.rivals = join(context, branch.rivals, rivals);
            PS_SCHEMA_PUSH(context, either.branches, branch);
        }
    }
    *choice = intersect(context, choice, &either);
}

const ps_schema_choice *ps_schema_expand(ps_schema_context *context, ps_schema_node *schema)
{
    if (schema->choice)
        return schema->choice;
    if (schema->is_expanding)
        ps_schema_refuse(context, schema, "\"$ref\" leads back here without entering a value");
    if (++context->depth > PS_SCHEMA_MAX_DEPTH)
        ps_schema_refuse(context, schema,
                         "\"$ref\", \"allOf\", \"anyOf\" and \"oneOf\" nest more than %d deep",
                         PS_SCHEMA_MAX_DEPTH);
    schema->is_expanding = true;
    ps_schema_branch own = {.types = ps_schema_read_keywords(context, schema)};
    if (own.types.is_stated || own.types.implied)
        PS_SCHEMA_PUSH(context, own.parts, schema);
    ps_schema_choice *choice = ps_schema_alloc(context, 1, sizeof *choice);
    if (own.types.allowed)
        PS_SCHEMA_PUSH(context, choice->branches, own);

    narrow(context, choice, ps_nodes_follow(context, schema));
    const ps_schema_node *all = ps_nodes_keyword(context, schema, "allOf");
    for (size_t i = 0; all && i < ps_json_length(all->json); i++)
        narrow(context, choice, ps_nodes_item(context, all, i));
    narrow_to_options(context, choice, ps_nodes_keyword(context, schema, "anyOf"), false);
    narrow_to_options(context, choice, ps_nodes_keyword(context, schema, "oneOf"), true);
    context->depth--;
    choice->place = schema;
    schema->choice = choice;
    return choice;
}

ps_schema_choice ps_branch_member(ps_schema_context *context, const ps_schema_branch *branch,
                                  const char *name)
{
    ps_schema_choice choice = anything(context);
    for (size_t i = 0; i < branch->parts.count; i++) {
        const ps_schema_node *part = branch->parts.items[i];
        const ps_schema_node *properties = ps_nodes_keyword(context, part, "properties");
        ps_schema_node *declared = name ? ps_nodes_member(context, properties, name) : NULL;
        narrow(context, &choice,
               declared ? declared : ps_nodes_keyword(context, part, "additionalProperties"));
    }
    return choice;
}

ps_schema_choice ps_branch_names(ps_schema_context *context, const ps_schema_branch *branch)
{
    ps_schema_choice choice = anything(context);
    for (size_t i = 0; i < branch->parts.count; i++)
        narrow(context, &choice,
               ps_nodes_keyword(context, branch->parts.items[i], "propertyNames"));
    return choice;
}

/* Before Draft 2020-12, "prefixItems" and "items" were called "items" and "additionalItems". */
static bool has_old_tuple(const ps_schema_node *schema)
{
    return json_object_is_type(ps_json_get(schema->json, "items"), json_type_array);
}

static const char *prefix_keyword(const ps_schema_node *schema)
{
    return has_old_tuple(schema) ? "items" : "prefixItems";
}

ps_schema_choice ps_branch_item(ps_schema_context *context, const ps_schema_branch *branch,
                                size_t index)
{
    ps_schema_choice choice = anything(context);
    for (size_t i = 0; i < branch->parts.count; i++) {
        const ps_schema_node *part = branch->parts.items[i];
        const char *rest = has_old_tuple(part) ? "additionalItems" : "items";
        ps_schema_node *own =
            ps_nodes_item(context, ps_nodes_keyword(context, part, prefix_keyword(part)), index);
        narrow(context, &choice, own ? own : ps_nodes_keyword(context, part, rest));
    }
    return choice;
}

size_t ps_branch_n_prefix_items(const ps_schema_branch *branch)
{
    size_t count = 0;
    for (size_t i = 0; i < branch->parts.count; i++) {
        const ps_schema_node *part = branch->parts.items[i];
        count = PS_MAX(count, ps_json_length(ps_json_get(part->json, prefix_keyword(part))));
    }
    return count;
}

unsigned ps_branch_types(const ps_schema_branch *branch)
{
    const ps_schema_types types = branch->types;
    return types.is_stated || !types.implied ? types.allowed : types.allowed & types.implied;
}

ps_schema_counts ps_branch_counts(const ps_schema_branch *branch, const char *min_keyword,
                                  const char *max_keyword)
{
    ps_schema_counts counts = {0, PS_SCHEMA_UNBOUNDED};
    for (size_t i = 0; i < branch->parts.count; i++) {
        json_object *min = ps_json_get(branch->parts.items[i]->json, min_keyword);
        json_object *max = ps_json_get(branch->parts.items[i]->json, max_keyword);
        /* json-c saturates at INT32_MAX, which no reply reaches. */
        counts.min = PS_MAX(counts.min, json_object_get_int(min));
        if (max)
            counts.max = PS_MIN(counts.max, json_object_get_int(max));
    }
    return counts;
}
