#include "text/schema/rules.h"

#include <stdlib.h>

int ps_rules_create(ps_schema_context *context)
{
    int rule;
    const size_t key[] = {0, context->rules.count};
    ps_rules_create_once(context, key, sizeof key, &rule);
    return rule;
}

bool ps_rules_create_once(ps_schema_context *context, const void *key, size_t size, int *rule)
{
    *rule = (int)ps_schema_intern(context, &context->rule_table, key, size);
    if ((size_t)*rule < context->rules.count)
        return false;
    PS_SCHEMA_PUSH(context, context->rules, {.place = context->place});
    return true;
}

void ps_rules_add(ps_schema_context *context, int rule, const char *alternative)
{
    ps_schema_spend(context, 16);
    PS_SCHEMA_PUSH(context, context->rules.items[rule].alternatives, alternative);
}

int ps_rules_shared(ps_schema_context *context, const char *text)
{
    int rule;
    if (ps_rules_create_once(context, text, strlen(text), &rule))
        ps_rules_add(context, rule, text);
    return rule;
}

int ps_rules_space(ps_schema_context *context)
{
    return ps_rules_shared(context, "(\" \" | \"\\n\" [ \\t]{0,40})?");
}

const char *ps_rules_repeat(ps_schema_context *context, int32_t min, int32_t max)
{
    if (max != PS_SCHEMA_UNBOUNDED)
        return ps_schema_format(context, "{%d,%d}", min, PS_MIN(max, PS_SCHEMA_MAX_REPEAT));
    return min ? ps_schema_format(context, "{%d,}", min) : "*";
}

/* The next rule that the text names, or -1. Moves past it. */
static int next_reference(const char **text)
{
    const char *mark = strchr(*text, '\001');
    if (!mark)
        return -1;
    char *end;
    const long rule = strtol(mark + 1, &end, 10);
    *text = end;
    return (int)rule;
}

/* The first rule in the alternative that matches nothing, or -1. */
static int dead_reference(const char *alternative, const bool *is_live)
{
    int rule;
    while ((rule = next_reference(&alternative)) >= 0 && is_live[rule])
        continue;
    return rule;
}

typedef struct {
    int rule, n_unproven;
} waiting_alternative;

/* [n_rules]: whether the rule matches some text. */
static const bool *find_live(ps_schema_context *context)
{
    const size_t n_rules = context->rules.count;
    bool *is_live = ps_schema_alloc(context, n_rules, sizeof *is_live);
    PS_SCHEMA_LIST(waiting_alternative *) *users = ps_schema_alloc(context, n_rules, sizeof *users);
    PS_SCHEMA_LIST(int) proven = {0};
    for (size_t rule = 0; rule < n_rules; rule++) {
        const ps_schema_rule *from = &context->rules.items[rule];
        for (size_t i = 0; i < from->alternatives.count; i++) {
            waiting_alternative *waiting = ps_schema_alloc(context, 1, sizeof *waiting);
            waiting->rule = (int)rule;
            const char *text = from->alternatives.items[i];
            for (int used; (used = next_reference(&text)) >= 0; waiting->n_unproven++)
                PS_SCHEMA_PUSH(context, users[used], waiting);
            if (!waiting->n_unproven)
                PS_SCHEMA_PUSH(context, proven, waiting->rule);
        }
    }
    while (proven.count) {
        const int rule = proven.items[--proven.count];
        for (size_t i = 0; !is_live[rule] && i < users[rule].count; i++)
            if (!--users[rule].items[i]->n_unproven)
                PS_SCHEMA_PUSH(context, proven, users[rule].items[i]->rule);
        is_live[rule] = true;
    }
    return is_live;
}

/* Follows the dead rules down, to name the innermost schema at fault. */
static _Noreturn void refuse_dead(ps_schema_context *context, int rule, const bool *is_live)
{
    const ps_schema_rule *rules = context->rules.items;
    for (int i = 0; i < 10 * PS_SCHEMA_MAX_DEPTH && rules[rule].alternatives.count; i++)
        rule = dead_reference(rules[rule].alternatives.items[0], is_live);
    ps_schema_refuse(context, rules[rule].place, "no value that can be generated satisfies it");
}

typedef struct {
    ps_schema_context *context;
    const char *name;
    ps_buffer *gbnf;
    const bool *is_live;
    size_t *numbers; /* [n_rules]: the place in `order`, or 0 */
    PS_SCHEMA_LIST(int) order;
} writer;

/* Skips rules that only name another. The rule is live, so they can't form a cycle. */
static int skip_aliases(ps_schema_context *context, int rule)
{
    while (context->rules.items[rule].alternatives.count == 1) {
        const char *text = context->rules.items[rule].alternatives.items[0];
        const int named = strncmp(text, " \001", 2) ? -1 : next_reference(&text);
        if (named < 0 || strcmp(text, " ") != 0)
            break;
        ps_schema_spend(context, 1);
        rule = named;
    }
    return rule;
}

static void write_name(writer *out, int rule)
{
    ps_buffer_append_text(out->gbnf, out->name);
    if (rule == out->order.items[0])
        return;
    if (!out->numbers[rule]) {
        out->numbers[rule] = out->order.count;
        PS_SCHEMA_PUSH(out->context, out->order, rule);
    }
    ps_buffer_printf(out->gbnf, "-%zu", out->numbers[rule]);
}

static void write_rule(writer *out, int rule)
{
    const ps_schema_rule *from = &out->context->rules.items[rule];
    write_name(out, rule);
    const char *separator = " ::= ";
    for (size_t i = 0; i < from->alternatives.count; i++) {
        const char *text = from->alternatives.items[i];
        if (dead_reference(text, out->is_live) >= 0)
            continue;
        ps_buffer_append_text(out->gbnf, separator);
        separator = " | ";
        while (*text) {
            const size_t size = strcspn(text += strspn(text, " "), "\001");
            ps_buffer_append(out->gbnf, text, size);
            text += size;
            if (*text) {
                write_name(out, skip_aliases(out->context, next_reference(&text)));
                ps_buffer_append(out->gbnf, " ", text[1] && !strchr("*{)", text[1]));
            }
        }
    }
    ps_buffer_append_text(out->gbnf, "\n");
}

void ps_rules_write(ps_schema_context *context, int root, const char *name, ps_buffer *gbnf)
{
    writer out = {.context = context, .name = name, .gbnf = gbnf, .is_live = find_live(context)};
    if (!out.is_live[root])
        refuse_dead(context, root, out.is_live);
    out.numbers = ps_schema_alloc(context, context->rules.count, sizeof *out.numbers);
    PS_SCHEMA_PUSH(context, out.order, skip_aliases(context, root));
    const size_t start = gbnf->size;
    for (size_t i = 0; i < out.order.count; i++) {
        write_rule(&out, out.order.items[i]);
        if (gbnf->failed)
            ps_schema_fail_memory(context);
        if (gbnf->size - start > PS_SCHEMA_MAX_GRAMMAR_BYTES)
            ps_schema_refuse(context, NULL, "too large: the limit is %d MiB of grammar",
                             PS_SCHEMA_MAX_GRAMMAR_BYTES >> 20);
    }
}
