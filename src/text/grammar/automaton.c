#include "text/grammar/automaton.h"

#include <stdlib.h>

#include "base/hash.h"

/* The context of the items that follow a call made at this place in the text. It isn't known until
 * all such calls are. The other bits are the rule's rank. */
#define UNSETTLED 0x80000000u

enum { NO_CONTEXT = 0 };
enum { STEPS_TO_ADD = 4 }; /* an item that is added is later hashed or sorted */

static void set_fault(ps_automaton *a, ps_automaton_fault fault)
{
    a->fault = a->fault ? a->fault : fault;
}

static bool spend(ps_automaton *a, size_t n_steps)
{
    a->work_left -= n_steps;
    if (a->work_left < 0)
        set_fault(a, PS_FAULT_WORK);
    return !a->fault;
}

static bool has_room(ps_automaton *a)
{
    if (ps_automaton_bytes(a) > PS_AUTOMATON_MAX_BYTES)
        set_fault(a, PS_FAULT_SIZE);
    return !a->fault;
}

static bool reserve(ps_automaton *a, void *array, size_t *capacity, size_t count, size_t item_size)
{
    if (count > *capacity && has_room(a) && !ps_array_reserve(array, capacity, count, item_size))
        set_fault(a, PS_FAULT_MEMORY);
    return !a->fault;
}

static bool add_item(ps_automaton *a, ps_items *list, ps_item item)
{
    if (!spend(a, STEPS_TO_ADD) ||
        !reserve(a, &list->items, &list->capacity, list->count + 1, sizeof item))
        return false;
    list->items[list->count++] = item;
    return true;
}

uint32_t ps_automaton_intern(ps_automaton *a, ps_interner *interner, const void *bytes, size_t size)
{
    const uint32_t id = has_room(a) ? ps_intern(interner, bytes, size) : 0;
    if (id == PS_NO_ID)
        set_fault(a, PS_FAULT_MEMORY);
    return a->fault ? 0 : id;
}

/* ---- Sets of items ---- */

static int compare_items(const void *left, const void *right)
{
    const ps_item *a = left, *b = right;
    if (a->node != b->node)
        return a->node < b->node ? -1 : 1;
    if (a->context != b->context)
        return a->context < b->context ? -1 : 1;
    return (a->count > b->count) - (a->count < b->count);
}

static void sort_items(ps_items *list)
{
    if (list->count > 1)
        qsort(list->items, list->count, sizeof *list->items, compare_items);
}

/* The id of the items in `a->set`, which is left empty. */
static uint32_t intern_set(ps_automaton *a, ps_interner *sets)
{
    ps_item *items = a->set.items;
    size_t n_items = 0;
    if (!a->fault)
        sort_items(&a->set);
    for (size_t i = 0; i < a->set.count; i++)
        if (!n_items || compare_items(&items[n_items - 1], &items[i]))
            items[n_items++] = items[i];
    a->set.count = 0;
    return ps_automaton_intern(a, sets, items, n_items * sizeof *items);
}

static ps_item twin_item(const ps_automaton *a, ps_item item)
{
    const ps_node *node = &a->network->nodes[item.node];
    const size_t most = item.count + a->lexicon->longest_bytes; /* a match takes a byte or more */
    if (most < node->min)
        item.count = 0;
    else if (item.count > node->min && most < node->max)
        item.count = node->min;
    item.context = a->contexts.entries[item.context].note;
    return item;
}

/* Whether the twins of a set's items differ from them. If so, they are put in `a->set`. */
static bool collect_twins(ps_automaton *a, const ps_interner *sets, uint32_t id)
{
    size_t n_items;
    const ps_item *items = ps_items_of(sets, id, &n_items);
    bool differs = false;
    for (size_t i = 0; i < n_items && !differs; i++) {
        const ps_item twin = twin_item(a, items[i]);
        differs = compare_items(&twin, &items[i]);
    }
    for (size_t i = 0; i < n_items && differs; i++)
        add_item(a, &a->set, twin_item(a, items[i]));
    return differs;
}

/* A context's items have contexts with lower ids, whose twins are known. */
static uint32_t make_context(ps_automaton *a)
{
    const uint32_t context = intern_set(a, &a->contexts);
    if (a->fault || a->contexts.entries[context].note != PS_NO_ID)
        return context;
    const uint32_t twin =
        collect_twins(a, &a->contexts, context) ? intern_set(a, &a->contexts) : context;
    if (!a->fault)
        a->contexts.entries[context].note = a->contexts.entries[twin].note = twin;
    return context;
}

static uint32_t make_state(ps_automaton *a)
{
    const size_t n_states = a->states.count, row_bytes = a->network->n_classes * sizeof *a->moves;
    reserve(a, &a->moves, &a->moves_capacity, n_states + 1, row_bytes);
    reserve(a, &a->facts, &a->facts_capacity, n_states + 1, sizeof *a->facts);
    const uint32_t state = intern_set(a, &a->states);
    if (a->states.count > n_states) {
        memset(a->moves + state * a->network->n_classes, 0xFF, row_bytes);
        memset(&a->facts[state], 0xFF, sizeof *a->facts);
    }
    return state;
}

uint32_t ps_automaton_twin(ps_automaton *a, uint32_t state)
{
    if (a->states.entries[state].note != PS_NO_ID)
        return a->states.entries[state].note;
    const uint32_t twin = collect_twins(a, &a->states, state) ? make_state(a) : state;
    if (!a->fault)
        a->states.entries[state].note = twin;
    return twin;
}

/* ---- From the items that have just read something to the next state ---- */

static uint32_t *slot_of(const ps_automaton *a, ps_item item)
{
    const size_t last = a->n_reached_slots - 1;
    size_t slot = ps_hash_bytes(a->states.seed, &item, sizeof item) & last;
    while (a->reached_slots[slot] &&
           compare_items(&a->reached.items[a->reached_slots[slot] - 1], &item))
        slot = (slot + 1) & last;
    return &a->reached_slots[slot];
}

static void reach(ps_automaton *a, ps_item item)
{
    if (2 * a->reached.count >= a->n_reached_slots) {
        const size_t n_slots = PS_MAX(4 * a->n_reached_slots, 128);
        if (!reserve(a, &a->reached_slots, &a->reached_slots_capacity, n_slots, sizeof(uint32_t)))
            return;
        a->n_reached_slots = n_slots;
        memset(a->reached_slots, 0, n_slots * sizeof(uint32_t));
        for (size_t i = 0; i < a->reached.count; i++)
            *slot_of(a, a->reached.items[i]) = i + 1;
    }
    uint32_t *slot = slot_of(a, item);
    if (spend(a, STEPS_TO_ADD) && !*slot && add_item(a, &a->reached, item))
        *slot = a->reached.count;
}

static void reach_all(ps_automaton *a, const ps_interner *sets, uint32_t id)
{
    size_t n_items;
    const ps_item *items = ps_items_of(sets, id, &n_items);
    for (size_t i = 0; i < n_items; i++)
        reach(a, items[i]);
}

/* `a->calls` gets the rule's rank in the place of a node, so that sorting puts callers first, and
 * the caller's index in `a->reached` in the place of a context. */
static void call_rule(ps_automaton *a, const ps_rule *rule, size_t caller)
{
    add_item(a, &a->calls, (ps_item){rule->rank, caller, 0});
    reach(a, (ps_item){rule->start, UNSETTLED | rule->rank, 0});
}

static void follow(ps_automaton *a, size_t index)
{
    const ps_item item = a->reached.items[index];
    const ps_node *node = &a->network->nodes[item.node];
    const ps_item next = {node->next, item.context, 0};
    switch (node->kind) {
    case PS_NODE_RETURN: /* from a rule that has read nothing, the caller has gone on already */
        if (!(item.context & UNSETTLED))
            reach_all(a, &a->contexts, item.context);
        break;
    case PS_NODE_FORK:
        reach(a, (ps_item){node->argument, item.context, 0});
        reach(a, next);
        break;
    case PS_NODE_EMPTY:
        reach(a, next);
        break;
    case PS_NODE_CALL:
        call_rule(a, &a->network->rules[node->argument], index);
        if (a->network->rules[node->argument].may_be_empty)
            reach(a, next);
        break;
    case PS_NODE_REPEAT:
        if (item.count < node->max)
            call_rule(a, &a->network->rules[node->argument], index);
        if (item.count >= node->min)
            reach(a, next);
        break;
    default:
        break;
    }
}

static ps_item settled(const ps_automaton *a, ps_item item)
{
    if (item.context & UNSETTLED)
        item.context = a->rule_contexts[item.context & ~UNSETTLED];
    return item;
}

/* Puts in `a->set` what goes on when the caller's rule returns. */
static void add_return(ps_automaton *a, ps_item caller)
{
    const ps_node *node = &a->network->nodes[caller.node];
    if (node->kind == PS_NODE_REPEAT) {
        caller.count += caller.count < node->min || node->max != PS_UNBOUNDED;
        add_item(a, &a->set, caller);
    } else if (node->next != PS_RETURN_NODE) {
        add_item(a, &a->set, (ps_item){node->next, caller.context, 0});
    } else { /* a tail call, so that right recursion is a loop */
        size_t n_items;
        const ps_item *items = ps_items_of(&a->contexts, caller.context, &n_items);
        for (size_t i = 0; i < n_items; i++)
            add_item(a, &a->set, items[i]);
    }
}

/* The state of all that follows from `a->reached`, which is left empty. */
static uint32_t close_state(ps_automaton *a)
{
    for (size_t i = 0; i < a->reached.count && !a->fault; i++)
        follow(a, i);
    sort_items(&a->calls);
    for (size_t i = 0; i < a->calls.count && !a->fault; i++) {
        const ps_item *call = &a->calls.items[i];
        add_return(a, settled(a, a->reached.items[call->context]));
        if (i + 1 == a->calls.count || call[1].node != call->node)
            a->rule_contexts[call->node] = make_context(a);
    }
    for (size_t i = 0; i < a->reached.count && !a->fault; i++) {
        const ps_node_kind kind = a->network->nodes[a->reached.items[i].node].kind;
        if (kind >= PS_NODE_BYTE || kind == PS_NODE_ACCEPT)
            add_item(a, &a->set, settled(a, a->reached.items[i]));
    }
    a->reached.count = a->calls.count = a->n_reached_slots = 0;
    return make_state(a);
}

uint32_t ps_automaton_start(ps_automaton *a)
{
    if (a->start == PS_DEAD_STATE) {
        add_item(a, &a->set, (ps_item){PS_ACCEPT_NODE, NO_CONTEXT, 0});
        reach(a, (ps_item){a->network->rules[a->network->start_rule].start, make_context(a), 0});
        a->start = close_state(a);
    }
    return a->start;
}

/* Also records the move for every byte that the same items read. */
uint32_t ps_automaton_find_move(ps_automaton *a, uint32_t state, unsigned char byte)
{
    const ps_network *network = a->network;
    size_t n_items;
    const ps_item *items = ps_items_of(&a->states, state, &n_items);
    if (!spend(a, n_items + network->n_classes / 4))
        return PS_DEAD_STATE;
    ps_byte_set others = {0}; /* the bytes that some item treats differently */
    for (size_t i = 0; i < n_items; i++) {
        const ps_node *node = &network->nodes[items[i].node];
        if (node->kind != PS_NODE_BYTE)
            continue;
        ps_byte_set set;
        memcpy(&set, ps_interner_get(&network->byte_sets, node->argument), sizeof set);
        const bool reads = ps_byte_set_has(&set, byte);
        for (size_t j = 0; j < PS_COUNT(set.words); j++)
            others.words[j] |= reads ? ~set.words[j] : set.words[j];
        if (reads)
            reach(a, (ps_item){node->next, items[i].context, 0});
    }
    const uint32_t next = a->reached.count ? close_state(a) : PS_DEAD_STATE;
    if (a->fault)
        return PS_DEAD_STATE;
    uint32_t *moves = a->moves + state * network->n_classes;
    for (uint32_t class = 0, n_classes = network->n_classes; class < n_classes; class ++)
        if (!ps_byte_set_has(&others, network->first_of_class[class]))
            moves[class] = next;
    return next;
}

uint32_t ps_automaton_read_token(ps_automaton *a, uint32_t state, const ps_spellings *spellings,
                                 int32_t token)
{
    const ps_slice bytes = ps_spelling_of(spellings, token);
    uint32_t as_text = bytes.size ? state : PS_DEAD_STATE;
    for (size_t i = 0; i < bytes.size && as_text != PS_DEAD_STATE; i++)
        as_text = ps_automaton_read_byte(a, as_text, bytes.data[i]);

    const bool is_end = ps_tokens_have(a->lexicon->ends, token);
    const bool is_ordinary = ps_tokens_have(a->lexicon->ordinary, token);
    const bool is_silent = ps_tokens_have(spellings->silent, token);
    size_t n_items;
    const ps_item *items = ps_items_of(&a->states, state, &n_items);
    for (size_t i = 0; i < n_items; i++) {
        const ps_node *node = &a->network->nodes[items[i].node];
        const bool is_named = node->argument == (uint32_t)token;
        if ((node->kind == PS_NODE_TOKEN && is_named) ||
            (node->kind == PS_NODE_NOT_TOKEN && !is_named && is_ordinary))
            reach(a, (ps_item){node->next, items[i].context, 0});
        if ((node->kind == PS_NODE_ACCEPT && is_end) || (node->kind == PS_NODE_BYTE && is_silent))
            reach(a, items[i]);
    }
    if (!a->reached.count)
        return as_text;
    reach_all(a, &a->states, as_text);
    return close_state(a);
}

/* ---- Moving to another automaton ---- */

/* Marks the contexts of a set's items, and returns about how many bytes the set takes. */
static size_t mark_contexts(const ps_interner *sets, uint32_t id, uint32_t *marks)
{
    size_t n_items;
    const ps_item *items = ps_items_of(sets, id, &n_items);
    for (size_t i = 0; i < n_items; i++)
        marks[items[i].context] = 1;
    return n_items * sizeof *items + sizeof(ps_interned);
}

static void collect_renamed(ps_automaton *a, const ps_interner *sets, uint32_t id,
                            const uint32_t *new_ids)
{
    size_t n_items;
    const ps_item *items = ps_items_of(sets, id, &n_items);
    for (size_t i = 0; i < n_items; i++)
        add_item(a, &a->set, (ps_item){items[i].node, new_ids[items[i].context], items[i].count});
}

uint32_t ps_automaton_import(ps_automaton *a, const ps_automaton *from, uint32_t state)
{
    uint32_t *new_ids = calloc(from->contexts.count, sizeof *new_ids); /* at first, marks */
    if (!new_ids) {
        set_fault(a, PS_FAULT_MEMORY);
        return PS_DEAD_STATE;
    }
    size_t size_bytes = mark_contexts(&from->states, state, new_ids);
    for (size_t id = from->contexts.count; id--;)
        if (new_ids[id])
            size_bytes += mark_contexts(&from->contexts, id, new_ids);
    if (size_bytes > PS_STATE_MAX_BYTES)
        set_fault(a, PS_FAULT_SIZE);
    for (size_t id = 0; id < from->contexts.count && !a->fault; id++) {
        if (new_ids[id]) {
            collect_renamed(a, &from->contexts, id, new_ids);
            new_ids[id] = make_context(a);
        }
    }
    collect_renamed(a, &from->states, state, new_ids);
    free(new_ids);
    return make_state(a);
}

ps_automaton *ps_automaton_create(const ps_network *network, const ps_lexicon *lexicon)
{
    ps_automaton *a = calloc(1, sizeof *a);
    if (!a)
        return NULL;
    a->network = network;
    a->lexicon = lexicon;
    a->rule_contexts = calloc(network->n_rules, sizeof *a->rule_contexts);
    a->path = calloc(lexicon->longest_bytes + 1, sizeof *a->path);
    a->tokens = calloc(2 * lexicon->n_words, sizeof *a->tokens);
    make_context(a); /* the empty sets: NO_CONTEXT and PS_DEAD_STATE */
    make_state(a);
    if (a->rule_contexts && a->path && a->tokens && !a->fault)
        return a;
    ps_automaton_destroy(a);
    return NULL;
}

size_t ps_automaton_bytes(const ps_automaton *a)
{
    const size_t n_numbers = a->moves_capacity * a->network->n_classes + a->reached_slots_capacity +
                             a->network->n_rules + 2 * a->lexicon->n_words;
    return ps_interner_bytes(&a->contexts) + ps_interner_bytes(&a->states) +
           ps_interner_bytes(&a->masks) + ps_interner_bytes(&a->followers) +
           (a->reached.capacity + a->calls.capacity + a->set.capacity) * sizeof(ps_item) +
           a->facts_capacity * sizeof *a->facts + n_numbers * sizeof(uint32_t);
}

void ps_automaton_destroy(ps_automaton *a)
{
    if (!a)
        return;
    ps_interner_free(&a->contexts);
    ps_interner_free(&a->states);
    ps_interner_free(&a->masks);
    ps_interner_free(&a->followers);
    free(a->moves);
    free(a->facts);
    free(a->reached.items);
    free(a->calls.items);
    free(a->set.items);
    free(a->reached_slots);
    free(a->rule_contexts);
    free(a->path);
    free(a->tokens);
    free(a);
}
