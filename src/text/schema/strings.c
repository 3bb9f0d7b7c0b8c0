/* Strings: a rule for each state of an automaton, and for each length where that is bounded. */
#include <ctype.h>

#include "text/schema/dfa.h"
#include "text/schema/translate.h"

/* Past this many rules for counting a pattern's characters, "maxLength" is lowered. */
enum { MAX_COUNTING_RULES = 8192 };

#define QUOTE "\"\\\"\""
#define HEX "[0-9a-fA-F]"

/* One code point in any spelling. A surrogate comes only as half of a pair. */
static const char any_character[] =
    "[^\"\\\\\\x00-\\x1F] | \"\\\\\" ([\"\\\\/bfnrt] | \"u\" ([0-9a-cefA-CEF] " HEX " " HEX " " HEX
    " | [dD] ([0-7] " HEX " " HEX " | [89abAB] " HEX " " HEX " \"\\\\u\" [dD] [c-fC-F] " HEX " " HEX
    ")))";

static bool needs_escape(int32_t code)
{
    return code < ' ' || code == '"' || code == '\\';
}

/* The letter of the escape, or 0 for one that is spelled \u00XX. */
static char escape_letter(int32_t code)
{
    static const char codes[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = code ? strchr(codes, code) : NULL;
    return found ? letters[found - codes] : 0;
}

void ps_translate_literal_string(ps_schema_context *context, ps_slice text)
{
    ps_buffer *out = &context->text;
    ps_schema_spend(context, text.size);
    ps_buffer_append_text(out, "\"\\\"");
    for (size_t i = 0; i < text.size; i++) {
        const unsigned char byte = text.data[i];
        if (!needs_escape(byte))
            ps_buffer_append(out, &byte, 1);
        else if (escape_letter(byte))
            ps_buffer_printf(out, "\\\\%s%c", byte < ' ' ? "" : "\\", escape_letter(byte));
        else
            ps_buffer_printf(out, "\\\\u%04x", byte);
    }
    ps_buffer_append_text(out, "\\\"\"");
}

static void write_code(ps_buffer *out, int32_t code)
{
    if (code < 0x80 && isalnum(code))
        ps_buffer_append(out, &(char){(char)code}, 1);
    else
        ps_buffer_printf(out,
                         code < 0x80      ? "\\x%02X"
                         : code < 0x10000 ? "\\u%04X"
                                          : "\\U%08X",
                         code);
}

/* A class of the characters that stand for themselves in JSON, or "[]". */
static const char *write_plain(ps_schema_context *context, const ps_char_set *set)
{
    static const ps_char_range plain[] = {
        {' ', '!'}, {'#', '['}, {']', 0xD7FF}, {0xE000, PS_LAST_CODE_POINT}};
    ps_buffer_append_text(&context->text, "[");
    for (size_t i = 0; i < set->count; i++)
        for (size_t j = 0; j < PS_COUNT(plain); j++) {
            const int32_t first = PS_MAX(set->items[i].first, plain[j].first);
            const int32_t last = PS_MIN(set->items[i].last, plain[j].last);
            if (first <= last)
                write_code(&context->text, first);
            if (first < last) {
                ps_buffer_append_text(&context->text, "-");
                write_code(&context->text, last);
            }
        }
    ps_buffer_append_text(&context->text, "]");
    return ps_schema_take_text(context);
}

/* One character of the set, each in its one shortest spelling. -1 if none can be written. */
static int translate_set(ps_schema_context *context, const ps_char_set *set)
{
    ps_schema_spend(context, 16 * set->count);
    const char *plain = write_plain(context, set);
    const bool has_plain = strcmp(plain, "[]") != 0;
    for (size_t i = 0; i < set->count; i++)
        for (int32_t code = set->items[i].first; code <= PS_MIN(set->items[i].last, '\\'); code++) {
            if (!needs_escape(code))
                continue;
            ps_schema_spend(context, 8);
            if (escape_letter(code))
                ps_buffer_printf(&context->text, " | \"%s%c\"", code < ' ' ? "" : "\\",
                                 escape_letter(code));
            else
                ps_buffer_printf(&context->text, " | \"u%04x\"", code);
        }
    const char *escapes = ps_schema_take_text(context);
    if (!*escapes)
        return has_plain ? ps_rules_shared(context, plain) : -1;
    const int escaped = ps_rules_shared(context, escapes + strlen(" | "));
    const char *either = ps_schema_format(context, "%s%s\"\\\\\"" PS_RULE, has_plain ? plain : "",
                                          has_plain ? " | " : "", escaped);
    return ps_rules_shared(context, either);
}

typedef struct {
    int characters; /* a rule */
    int32_t target;
} move;

typedef PS_SCHEMA_LIST(move) moves;

static moves find_moves(ps_schema_context *context, const ps_dfa_state *state)
{
    const ps_dfa_edge *edges = state->edges.items;
    moves found = {0};
    ps_schema_spend(context, state->edges.count * state->edges.count);
    for (size_t i = 0; i < state->edges.count; i++) {
        size_t first = 0;
        while (edges[first].target != edges[i].target)
            first++;
        if (first < i || edges[i].target == PS_DFA_DEAD)
            continue;
        ps_char_set set = {0};
        for (size_t j = i; j < state->edges.count; j++)
            if (edges[j].target == edges[i].target)
                PS_SCHEMA_PUSH(context, set, {j ? edges[j - 1].last + 1 : 0, edges[j].last});
        const int characters = translate_set(context, &set);
        if (characters >= 0)
            PS_SCHEMA_PUSH(context, found, {characters, edges[i].target});
    }
    return found;
}

/* The longest length to count to: unbounded if the automaton stops short of the maximum anyway. */
static int32_t fit_max_length(ps_schema_context *context, const ps_dfa *automaton,
                              const moves *all_moves, ps_schema_counts lengths)
{
    if (lengths.max == PS_SCHEMA_UNBOUNDED)
        return lengths.max;
    int32_t *reached_at = ps_schema_alloc(context, automaton->states.count, sizeof *reached_at);
    PS_SCHEMA_LIST(int32_t) reached = {0}; /* the states of each length in turn */
    PS_SCHEMA_PUSH(context, reached, PS_DFA_START);
    int32_t affordable = lengths.max;
    bool is_open = false, has_match = false;
    size_t i = 0;
    for (int32_t length = 0; i < reached.count; length++) {
        const bool has_loop = (size_t)length > automaton->states.count;
        if (length > lengths.max || (has_loop && affordable < lengths.max))
            return affordable;
        for (const size_t end = reached.count; i < end; i++) {
            const int32_t state = reached.items[i];
            const bool accepts = automaton->states.items[state].accepts;
            is_open |= accepts && ps_dfa_is_settled(automaton, state);
            has_match |= is_open || (accepts && length >= lengths.min);
            ps_schema_spend(context, 1 + all_moves[state].count);
            for (size_t j = 0; j < all_moves[state].count; j++) {
                const int32_t target = all_moves[state].items[j].target;
                if (reached_at[target] != length + 1)
                    PS_SCHEMA_PUSH(context, reached, target);
                reached_at[target] = length + 1;
            }
        }
        if (has_match && length >= lengths.min && reached.count > MAX_COUNTING_RULES)
            affordable = PS_MIN(affordable, length);
    }
    return is_open ? lengths.max : PS_SCHEMA_UNBOUNDED;
}

typedef struct {
    int32_t state, length;
} position;

typedef struct {
    ps_schema_table table;
    PS_SCHEMA_LIST(int) rules;
} positions;

static int find_position(ps_schema_context *context, positions *all, position at)
{
    const size_t number = ps_schema_intern(context, &all->table, &at, sizeof at);
    if (number == all->rules.count)
        PS_SCHEMA_PUSH(context, all->rules, ps_rules_create(context));
    return all->rules.items[number];
}

/* Any characters up to the closing quote. All strings that have nothing more to obey share it. */
static int translate_free_rest(ps_schema_context *context, ps_schema_counts lengths, int32_t length)
{
    const int32_t max = lengths.max == PS_SCHEMA_UNBOUNDED ? lengths.max : lengths.max - length;
    const char *repeat = ps_rules_repeat(context, PS_MAX(0, lengths.min - length), max);
    const int character = ps_rules_shared(context, any_character);
    return ps_rules_shared(context,
                           ps_schema_format(context, PS_RULE "%s " QUOTE, character, repeat));
}

/* All that follows the opening quote. */
static int translate_automaton(ps_schema_context *context, const ps_dfa *automaton,
                               ps_schema_counts lengths)
{
    moves *all_moves = ps_schema_alloc(context, automaton->states.count, sizeof *all_moves);
    for (size_t i = 0; i < automaton->states.count; i++)
        if (!ps_dfa_is_settled(automaton, (int32_t)i))
            all_moves[i] = find_moves(context, &automaton->states.items[i]);
    lengths.max = fit_max_length(context, automaton, all_moves, lengths);
    const int32_t top = lengths.max == PS_SCHEMA_UNBOUNDED ? lengths.min : lengths.max;

    positions all = {0};
    const int start = find_position(context, &all, (position){PS_DFA_START, 0});
    for (size_t i = 0; i < all.rules.count; i++) {
        const position at = *(const position *)all.table.keys.items[i].data;
        const int rule = all.rules.items[i];
        const bool accepts = automaton->states.items[at.state].accepts;
        if (accepts && ps_dfa_is_settled(automaton, at.state))
            PS_RULE_ADD(context, rule, PS_RULE, translate_free_rest(context, lengths, at.length));
        else if (accepts && at.length >= lengths.min)
            ps_rules_add(context, rule, QUOTE);
        for (size_t j = 0; at.length < lengths.max && j < all_moves[at.state].count; j++) {
            const move step = all_moves[at.state].items[j];
            const position next = {step.target, PS_MIN(at.length + 1, top)};
            PS_RULE_ADD(context, rule, PS_RULE PS_RULE, step.characters,
                        find_position(context, &all, next));
        }
    }
    return start;
}

static const ps_dfa *find_pattern(ps_schema_context *context, ps_slice pattern,
                                  const ps_schema_node *place)
{
    const size_t number =
        ps_schema_intern(context, &context->pattern_table, pattern.data, pattern.size);
    if (number == context->patterns.count)
        PS_SCHEMA_PUSH(context, context->patterns,
                       ps_dfa_search(context, ps_regex_parse(context, pattern, place)));
    return context->patterns.items[number];
}

typedef PS_SCHEMA_LIST(const ps_dfa *) automata;

/* Those of every "pattern" and "format" in the branch. */
static automata find_patterns(ps_schema_context *context, const ps_schema_branch *branch)
{
    automata found = {0};
    for (size_t i = 0; i < branch->parts.count; i++) {
        const ps_schema_node *part = branch->parts.items[i];
        json_object *pattern = ps_json_get(part->json, "pattern");
        if (pattern)
            PS_SCHEMA_PUSH(context, found, find_pattern(context, ps_schema_string(pattern), part));
        const char *format = ps_json_get_string(part->json, "format");
        const char *known = format ? ps_schema_format_pattern(format) : "";
        if (!known)
            ps_schema_refuse(context, part, "\"format\" %s is not supported",
                             strlen(format) < 80 ? format : "of this name");
        if (*known)
            PS_SCHEMA_PUSH(context, found, find_pattern(context, ps_slice_of(known), part));
    }
    return found;
}

int ps_translate_string(ps_schema_context *context, const ps_schema_branch *branch,
                        const ps_slice *excluded, size_t n_excluded)
{
    const ps_schema_counts lengths = ps_translate_counts(context, branch, "minLength", "maxLength");
    const automata patterns = find_patterns(context, branch);
    if (lengths.min > lengths.max)
        return ps_rules_create(context);
    ps_buffer_printf(&context->text, "string %d %d", lengths.min, lengths.max);
    for (size_t i = 0; i < patterns.count; i++)
        ps_buffer_printf(&context->text, " %p", (const void *)patterns.items[i]);
    if (n_excluded)
        ps_buffer_printf(&context->text, " but %p", (const void *)excluded);
    const char *key = ps_schema_take_text(context);
    int rule;
    if (!ps_rules_create_once(context, key, strlen(key), &rule))
        return rule;

    const ps_dfa *all =
        patterns.count ? patterns.items[0] : find_pattern(context, ps_slice_of(""), NULL);
    for (size_t i = 1; i < patterns.count; i++)
        all = ps_dfa_combine(context, all, patterns.items[i], false);
    if (n_excluded) {
        const ps_regex *words = ps_regex_of_words(context, excluded, n_excluded);
        all = ps_dfa_combine(context, all, ps_dfa_search(context, words), true);
    }
    PS_RULE_ADD(context, rule, QUOTE PS_RULE, translate_automaton(context, all, lengths));
    return rule;
}

bool ps_branch_accepts_string(ps_schema_context *context, const ps_schema_branch *branch,
                              ps_slice text)
{
    const automata patterns = find_patterns(context, branch);
    for (size_t i = 0; i < patterns.count; i++)
        if (!ps_dfa_accepts(context, patterns.items[i], text))
            return false;
    int32_t length = 0;
    ps_schema_spend(context, text.size / 8);
    for (size_t i = 0; i < text.size; i++)
        length += !ps_utf8_is_continuation(text.data[i]);
    const ps_schema_counts lengths = ps_branch_counts(branch, "minLength", "maxLength");
    return length >= lengths.min && length <= lengths.max;
}
