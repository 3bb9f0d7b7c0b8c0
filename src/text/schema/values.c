#include "text/schema/values.h"

#include "text/schema/translate.h"

/* How many objects deep a member that tells two options apart is looked for. */
enum { MAX_DISCRIMINATOR_DEPTH = 2 };

/* As JSON Schema has it, where 1 equals 1.0. */
static bool are_equal(ps_schema_context *context, json_object *a, json_object *b)
{
    const unsigned type = ps_schema_type_of(a);
    ps_schema_spend(context, 2 + (size_t)json_object_get_string_len(a) / 64);
    if (type != ps_schema_type_of(b) || ps_json_length(a) != ps_json_length(b))
        return false;
    if (type & PS_TYPE_NUMBER)
        return ps_schema_numbers_are_equal(a, b);
    if (type == PS_TYPE_OBJECT) {
        json_object *other;
        json_object_object_foreach(a, key, member)
        {
            ps_schema_spend(context, strlen(key) / 8);
            if (!json_object_object_get_ex(b, key, &other) || !are_equal(context, member, other))
                return false;
        }
        return json_object_object_length(a) == json_object_object_length(b);
    }
    for (size_t i = 0; i < ps_json_length(a); i++)
        if (!are_equal(context, json_object_array_get_idx(a, i), json_object_array_get_idx(b, i)))
            return false;
    return type == PS_TYPE_ARRAY || json_object_equal(a, b);
}

/* Whether every "const" and "enum" of the branch has the value. `source` is known to. */
static bool is_listed(ps_schema_context *context, const ps_schema_branch *branch,
                      json_object *value, const json_object *source)
{
    for (size_t i = 0; i < branch->parts.count; i++) {
        json_object *schema = branch->parts.items[i]->json, *constant;
        ps_schema_spend(context, 4);
        if (json_object_object_get_ex(schema, "const", &constant) &&
            !are_equal(context, constant, value))
            return false;
        json_object *list = ps_json_get(schema, "enum");
        bool found = !list || list == source;
        for (size_t j = 0; !found && j < ps_json_length(list); j++)
            found = are_equal(context, json_object_array_get_idx(list, j), value);
        if (!found)
            return false;
    }
    return true;
}

static bool is_within(ps_schema_counts counts, size_t count)
{
    return count >= (size_t)counts.min && count <= (size_t)counts.max;
}

static bool accepts_array(ps_schema_context *context, const ps_schema_branch *branch,
                          json_object *array)
{
    for (size_t i = 0; i < ps_json_length(array); i++) {
        const ps_schema_choice item = ps_branch_item(context, branch, i);
        if (!ps_choice_accepts(context, &item, json_object_array_get_idx(array, i)))
            return false;
    }
    return is_within(ps_branch_counts(branch, "minItems", "maxItems"), ps_json_length(array));
}

static bool accepts_object(ps_schema_context *context, const ps_schema_branch *branch,
                           json_object *object)
{
    ps_schema_table required = {0};
    ps_branch_add_required(context, branch, &required);
    for (size_t i = 0; i < required.keys.count; i++)
        if (!json_object_object_get_ex(object, required.keys.items[i].data, NULL))
            return false;
    const ps_schema_choice names = ps_branch_names(context, branch);
    json_object_object_foreach(object, key, value)
    {
        const ps_schema_choice member = ps_branch_member(context, branch, key);
        if (!ps_choice_accepts_name(context, &names, key) ||
            !ps_choice_accepts(context, &member, value))
            return false;
    }
    return is_within(ps_branch_counts(branch, "minProperties", "maxProperties"),
                     (size_t)json_object_object_length(object));
}

static bool accepts(ps_schema_context *context, const ps_schema_branch *branch, json_object *value,
                    const json_object *source)
{
    const unsigned type = ps_schema_type_of(value);
    ps_schema_spend(context, 1 + 8 * branch->parts.count);
    if (!(type & ps_branch_types(branch)) || !is_listed(context, branch, value, source))
        return false;
    if (type & PS_TYPE_NUMBER)
        return ps_branch_accepts_number(branch, value);
    if (type == PS_TYPE_STRING)
        return ps_branch_accepts_string(context, branch, ps_schema_string(value));
    if (type == PS_TYPE_ARRAY)
        return accepts_array(context, branch, value);
    return type != PS_TYPE_OBJECT || accepts_object(context, branch, value);
}

bool ps_choice_accepts(ps_schema_context *context, const ps_schema_choice *choice,
                       json_object *value)
{
    for (size_t i = 0; i < choice->branches.count; i++) {
        ps_branch_check_rivals(context, &choice->branches.items[i]);
        if (accepts(context, &choice->branches.items[i], value, NULL))
            return true;
    }
    return false;
}

bool ps_choice_accepts_name(ps_schema_context *context, const ps_schema_choice *choice,
                            const char *name)
{
    json_object_put(context->name);
    context->name = json_object_new_string(name);
    if (!context->name)
        ps_schema_fail_memory(context);
    return ps_choice_accepts(context, choice, context->name);
}

/* The values of the branch's first "const" or "enum", and that "enum". */
static bool find_candidates(ps_schema_context *context, const ps_schema_branch *branch,
                            ps_schema_values *values, json_object **list)
{
    for (size_t i = 0; i < branch->parts.count; i++) {
        json_object *schema = branch->parts.items[i]->json, *constant;
        *list = NULL;
        if (json_object_object_get_ex(schema, "const", &constant)) {
            PS_SCHEMA_PUSH(context, *values, constant);
            return true;
        }
        *list = ps_json_get(schema, "enum");
        for (size_t j = 0; j < ps_json_length(*list); j++)
            PS_SCHEMA_PUSH(context, *values, json_object_array_get_idx(*list, j));
        if (*list)
            return true;
    }
    return false;
}

bool ps_branch_values(ps_schema_context *context, const ps_schema_branch *branch,
                      ps_schema_values *values)
{
    ps_schema_values candidates = {0};
    json_object *list = NULL;
    const bool found = find_candidates(context, branch, &candidates, &list);
    for (size_t i = 0; i < candidates.count; i++)
        if (accepts(context, branch, candidates.items[i], list))
            PS_SCHEMA_PUSH(context, *values, candidates.items[i]);
    return found;
}

static bool excludes_choice(ps_schema_context *context, const ps_schema_branch *branch,
                            const ps_schema_choice *rival, int depth);

/* A member that either side requires is there whenever both match, so it can tell them apart. */
static bool has_discriminator(ps_schema_context *context, const ps_schema_branch *branch,
                              const ps_schema_branch *rival, int depth)
{
    ps_schema_table required = {0};
    ps_branch_add_required(context, branch, &required);
    ps_branch_add_required(context, rival, &required);
    for (size_t i = 0; i < required.keys.count; i++) {
        const char *name = required.keys.items[i].data;
        const ps_schema_choice own = ps_branch_member(context, branch, name);
        const ps_schema_choice other = ps_branch_member(context, rival, name);
        size_t n = 0;
        while (n < own.branches.count &&
               excludes_choice(context, &own.branches.items[n], &other, depth + 1))
            n++;
        if (n == own.branches.count)
            return true;
    }
    return false;
}

static bool excludes(ps_schema_context *context, const ps_schema_branch *branch,
                     const ps_schema_branch *rival, int depth)
{
    const unsigned common = ps_branch_types(branch) & rival->types.allowed;
    ps_schema_spend(context, 1 + branch->parts.count);
    if (!common)
        return true;
    ps_schema_values values = {0};
    json_object *list = NULL;
    if (!find_candidates(context, branch, &values, &list))
        return common == PS_TYPE_OBJECT && depth < MAX_DISCRIMINATOR_DEPTH &&
               has_discriminator(context, branch, rival, depth);
    for (size_t i = 0; i < values.count; i++)
        if (ps_schema_type_of(values.items[i]) & common &&
            is_listed(context, branch, values.items[i], list) &&
            is_listed(context, rival, values.items[i], NULL))
            return false;
    return true;
}

static bool excludes_choice(ps_schema_context *context, const ps_schema_branch *branch,
                            const ps_schema_choice *rival, int depth)
{
    ps_schema_spend(context, 1);
    for (size_t i = 0; i < rival->branches.count; i++)
        if (!excludes(context, branch, &rival->branches.items[i], depth))
            return false;
    return true;
}

void ps_branch_check_rivals(ps_schema_context *context, const ps_schema_branch *branch)
{
    for (size_t i = 0; i < branch->rivals.count; i++) {
        ps_schema_node *rival = branch->rivals.items[i];
        if (!excludes_choice(context, branch, ps_schema_expand(context, rival), 0))
            ps_schema_refuse(context, rival,
                             "\"oneOf\" is supported only where its options differ in type or in a "
                             "constant, and this one may overlap another; \"anyOf\" allows that");
    }
}
