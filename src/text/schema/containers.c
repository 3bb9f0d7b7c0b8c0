/* Arrays and objects. Each is a chain of rules, built from its end, in which the character after a
 * value decides whether another follows. */
#include "text/schema/translate.h"
#include "text/schema/values.h"

static int32_t subtract(int32_t max, int32_t count)
{
    return max == PS_SCHEMA_UNBOUNDED ? max : max - count;
}

int ps_translate_array(ps_schema_context *context, const ps_schema_branch *branch)
{
    const ps_schema_counts counts = ps_translate_counts(context, branch, "minItems", "maxItems");
    const int space = ps_rules_space(context), array = ps_rules_create(context);
    if (counts.min > counts.max)
        return array;
    /* The first item has no comma, so it is always written out, like those of a tuple. */
    const size_t n_prefix = PS_MAX(1, ps_branch_n_prefix_items(branch));
    const int32_t n_written = (int32_t)PS_MIN(n_prefix, (size_t)counts.max);
    int rest = -1; /* all that follows the first i items */
    for (int32_t i = n_written; i >= 0; i--) {
        const int after = rest;
        rest = ps_rules_create(context);
        if (i >= counts.min && i)
            PS_RULE_ADD(context, rest, PS_RULE "\"]\"", space);
        else if (i >= counts.min)
            ps_rules_add(context, rest, "\"]\"");
        if (i == counts.max)
            continue;
        const int item = ps_translate_choice(context, ps_branch_item(context, branch, (size_t)i));
        if (i == n_written)
            PS_RULE_ADD(
                context, rest, "(\",\"" PS_RULE PS_RULE ")%s" PS_RULE "\"]\"", space, item,
                ps_rules_repeat(context, PS_MAX(1, counts.min - i), subtract(counts.max, i)),
                space);
        else if (i)
            PS_RULE_ADD(context, rest, "\",\"" PS_RULE PS_RULE PS_RULE, space, item, after);
        else
            PS_RULE_ADD(context, rest, PS_RULE PS_RULE, item, after);
    }
    PS_RULE_ADD(context, array, "\"[\"" PS_RULE PS_RULE, space, rest);
    return array;
}

/* json-c would cut a key at a zero. */
static bool is_name(ps_slice text)
{
    return !memchr(text.data, 0, text.size) && ps_utf8_valid_size(text) == text.size;
}

static size_t add_name(ps_schema_context *context, const ps_schema_node *place, const char *keyword,
                       ps_slice name, ps_schema_table *names)
{
    if (!is_name(name))
        ps_schema_refuse(context, place, "\"%s\" has a name with U+0000 or invalid UTF-8", keyword);
    return ps_schema_intern(context, names, name.data, name.size);
}

void ps_branch_add_required(ps_schema_context *context, const ps_schema_branch *branch,
                            ps_schema_table *names)
{
    for (size_t i = 0; i < branch->parts.count; i++) {
        json_object *list = ps_json_get(branch->parts.items[i]->json, "required");
        for (size_t j = 0; j < ps_json_length(list); j++)
            add_name(context, branch->parts.items[i], "required",
                     ps_schema_string(json_object_array_get_idx(list, j)), names);
    }
}

typedef struct {
    ps_schema_context *context;
    const ps_schema_branch *branch;
    ps_schema_table names; /* of the members that are written out, in order */
    bool *is_required;     /* [n_names] */
    int32_t n_required;
    int free_member; /* a rule, or -1 */
    ps_schema_counts counts;
} object_plan;

/* Returns whether other members are wanted: when asked for, or when none are declared. */
static bool add_declared_names(object_plan *plan)
{
    bool declares = false, invites = false;
    for (size_t i = 0; i < plan->branch->parts.count; i++) {
        const ps_schema_node *part = plan->branch->parts.items[i];
        json_object *properties = ps_json_get(part->json, "properties");
        invites |= ps_json_get(part->json, "additionalProperties") != NULL;
        if (!properties)
            continue;
        declares = true;
        json_object_object_foreach(properties, name, schema)
        {
            (void)schema;
            add_name(plan->context, part, "properties", ps_slice_of(name), &plan->names);
        }
    }
    ps_branch_add_required(plan->context, plan->branch, &plan->names);
    return invites || !declares || (size_t)plan->counts.min > plan->names.keys.count;
}

/* Names that "propertyNames" lists are written out too, so that none comes twice. */
static void add_free_member(object_plan *plan, const ps_schema_choice *names)
{
    ps_schema_context *context = plan->context;
    const ps_schema_choice value = ps_branch_member(context, plan->branch, NULL);
    PS_SCHEMA_LIST(const ps_schema_branch *) open = {0};
    for (size_t i = 0; value.branches.count && i < names->branches.count; i++) {
        const ps_schema_branch *branch = &names->branches.items[i];
        ps_schema_values listed = {0};
        ps_branch_check_rivals(context, branch);
        if (!ps_branch_values(context, branch, &listed) && ps_branch_types(branch) & PS_TYPE_STRING)
            PS_SCHEMA_PUSH(context, open, branch);
        for (size_t j = 0; j < listed.count; j++)
            if (ps_schema_type_of(listed.items[j]) == PS_TYPE_STRING)
                add_name(context, context->place, "propertyNames",
                         ps_schema_string(listed.items[j]), &plan->names);
    }
    if (!open.count)
        return;
    const int key = ps_rules_create(context);
    for (size_t i = 0; i < open.count; i++)
        PS_RULE_ADD(context, key, PS_RULE,
                    ps_translate_string(context, open.items[i], plan->names.keys.items,
                                        plan->names.keys.count));
    plan->free_member = ps_rules_create(context);
    PS_RULE_ADD(context, plan->free_member, PS_RULE "\":\" \" \"?" PS_RULE, key,
                ps_translate_choice(context, value));
}

static void mark_required(object_plan *plan)
{
    ps_schema_table required = {0};
    ps_branch_add_required(plan->context, plan->branch, &required);
    plan->n_required = (int32_t)required.keys.count;
    plan->is_required = ps_schema_alloc(plan->context, plan->names.keys.count, sizeof(bool));
    for (size_t i = 0; i < required.keys.count; i++) {
        const ps_slice name = required.keys.items[i];
        plan->is_required[ps_schema_intern(plan->context, &plan->names, name.data, name.size)] =
            true;
    }
}

/* Drops bounds that always hold, and returns how far members have to be counted. */
static int32_t settle_counts(object_plan *plan)
{
    const int32_t n_names = (int32_t)plan->names.keys.count;
    ps_schema_counts *counts = &plan->counts;
    if (plan->free_member >= 0 && counts->min > n_names + 1)
        ps_schema_refuse(plan->context, plan->context->place,
                         "\"minProperties\" needs several undeclared members, and a grammar can't "
                         "keep their names distinct");
    if (counts->min <= plan->n_required)
        counts->min = 0;
    if (plan->free_member < 0 && counts->max >= n_names)
        counts->max = PS_SCHEMA_UNBOUNDED;
    return PS_MIN(n_names, counts->max == PS_SCHEMA_UNBOUNDED ? counts->min : counts->max);
}

/* Undeclared members, and the closing brace, after `count` others. Their names may repeat, so
 * together they count as one towards the minimum. */
static int translate_free_members(const object_plan *plan, int32_t count)
{
    ps_schema_context *context = plan->context;
    const int rule = ps_rules_create(context), space = ps_rules_space(context);
    if (plan->free_member >= 0 && count < plan->counts.max && count + 1 >= plan->counts.min)
        PS_RULE_ADD(context, rule, PS_RULE "(\",\"" PS_RULE PS_RULE ")%s" PS_RULE "\"}\"",
                    plan->free_member, space, plan->free_member,
                    ps_rules_repeat(context, 0, subtract(plan->counts.max, count + 1)), space);
    return rule;
}

static int translate_member(const object_plan *plan, const ps_schema_choice *names, ps_slice name)
{
    ps_schema_context *context = plan->context;
    const int rule = ps_rules_create(context);
    if (!ps_choice_accepts_name(context, names, name.data))
        return rule;
    const int value =
        ps_translate_choice(context, ps_branch_member(context, plan->branch, name.data));
    ps_translate_literal_string(context, name);
    PS_RULE_ADD(context, rule, "%s \":\" \" \"?" PS_RULE, ps_schema_take_text(context), value);
    return rule;
}

int ps_translate_object(ps_schema_context *context, const ps_schema_branch *branch)
{
    object_plan plan = {.context = context, .branch = branch, .free_member = -1};
    plan.counts = ps_translate_counts(context, branch, "minProperties", "maxProperties");
    const ps_schema_choice names = ps_branch_names(context, branch);
    if (add_declared_names(&plan))
        add_free_member(&plan, &names);
    mark_required(&plan);
    const int32_t top = settle_counts(&plan);
    const int space = ps_rules_space(context);

    /* [top + 1]: after that many members, one from the i-th name on and all that follows it. */
    int *rest = ps_schema_alloc(context, (size_t)top + 1, sizeof *rest);
    for (int32_t count = 0; count <= top; count++)
        rest[count] = translate_free_members(&plan, count);
    bool may_end = true;
    for (int32_t i = (int32_t)plan.names.keys.count - 1; i >= 0; i--) {
        const int member = translate_member(&plan, &names, plan.names.keys.items[i]);
        for (int32_t count = 0; count <= PS_MIN(i, top); count++) {
            const int rule = ps_rules_create(context), after = ps_rules_create(context);
            const int32_t next = PS_MIN(count + 1, top);
            PS_RULE_ADD(context, after, "\",\"" PS_RULE PS_RULE, space, rest[next]);
            if (may_end && next >= plan.counts.min)
                PS_RULE_ADD(context, after, PS_RULE "\"}\"", space);
            if (count < plan.counts.max)
                PS_RULE_ADD(context, rule, PS_RULE PS_RULE, member, after);
            if (!plan.is_required[i])
                PS_RULE_ADD(context, rule, PS_RULE, rest[count]);
            rest[count] = rule;
        }
        may_end &= !plan.is_required[i];
    }
    const int inside = ps_rules_create(context), object = ps_rules_create(context);
    PS_RULE_ADD(context, inside, PS_RULE, rest[0]);
    if (may_end && !plan.counts.min)
        ps_rules_add(context, inside, "\"}\"");
    PS_RULE_ADD(context, object, "\"{\"" PS_RULE PS_RULE, space, inside);
    return object;
}
