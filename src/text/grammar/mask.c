/* Finds and keeps the tokens that a state can read. */
#include "text/grammar/automaton.h"

enum { MAX_STATES = 32 };

/* With more states than fit, an alphabet is not worth following. */
typedef struct {
    uint32_t states[MAX_STATES];
    size_t count;
} state_list;

static bool add_state(state_list *list, uint32_t state)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->states[i] == state)
            return true;
    if (list->count == MAX_STATES)
        return false;
    list->states[list->count++] = state;
    return true;
}

#define MIXED (PS_NO_ID - 1)
enum { N_PLACES = 8 }; /* in a character; see ps_alphabet_step */

/* Lists the states that one character of the alphabet leads to. False unless the state reads every
 * such character, or not even the start of one. */
static bool find_followers(ps_automaton *a, uint32_t state, int alphabet, state_list *followers)
{
    state_list within = {{state * N_PLACES}, 1}; /* a state, and the place in the character */
    bool reads_some = false, refuses_some = false;
    for (size_t i = 0; i < within.count; i++) {
        const int place = within.states[i] % N_PLACES;
        for (int byte = place ? 0x80 : 0; byte < (place ? 0xC0 : 0x100); byte++) {
            const int next_place = ps_alphabet_step(alphabet, place, byte);
            if (next_place < 0)
                continue;
            const uint32_t next = ps_automaton_read_byte(a, within.states[i] / N_PLACES, byte);
            refuses_some |= next == PS_DEAD_STATE;
            reads_some |= next != PS_DEAD_STATE;
            if (reads_some &&
                (refuses_some || !(next_place ? add_state(&within, next * N_PLACES + next_place)
                                              : add_state(followers, next))))
                return false;
        }
    }
    return true;
}

/* The id of that list, or MIXED. */
static uint32_t followers_of(ps_automaton *a, uint32_t state, int alphabet)
{
    if (a->facts[state].followers[alphabet] != PS_NO_ID)
        return a->facts[state].followers[alphabet];
    state_list list = {0};
    uint32_t id = MIXED;
    if (find_followers(a, state, alphabet, &list))
        id = ps_automaton_intern(a, &a->followers, list.states, list.count * sizeof *list.states);
    if (a->fault)
        return MIXED;
    return a->facts[state].followers[alphabet] = id;
}

/* The n such that the state reads any n characters of the alphabet and never more, or the length of
 * the alphabet's longest tokens if it reads any that many. Else -1. */
static int free_length(ps_automaton *a, uint32_t state, int alphabet)
{
    state_list now = {{state}, 1};
    for (int length = 0; length < PS_ALPHABET_MAX_CHARACTERS; length++) {
        state_list next = {0};
        bool some_stop = false;
        for (size_t i = 0; i < now.count; i++) {
            const uint32_t id = followers_of(a, now.states[i], alphabet);
            if (id == MIXED)
                return -1;
            const uint32_t *followers = ps_interner_get(&a->followers, id);
            const size_t n_followers = a->followers.entries[id].size / sizeof *followers;
            some_stop |= !n_followers;
            for (size_t j = 0; j < n_followers; j++)
                if (!add_state(&next, followers[j]))
                    return -1;
        }
        if (some_stop)
            return next.count ? -1 : length;
        now = next;
    }
    return PS_ALPHABET_MAX_CHARACTERS;
}

static void walk_trie(ps_automaton *a, uint32_t state, const ps_trie *trie, ps_token_set *tokens)
{
    const ps_trie_node *nodes = trie->nodes;
    uint32_t *path = a->path;
    path[0] = state;
    for (size_t i = 0, n_nodes = trie->n_nodes; i < n_nodes;) {
        const ps_trie_node node = nodes[i];
        const uint32_t next = ps_automaton_read_byte(a, path[node.depth], node.byte);
        if (next == PS_DEAD_STATE) {
            i = node.end;
            continue;
        }
        path[node.depth + 1] = next;
        if (node.token >= 0)
            ps_tokens_add(tokens, node.token);
        i++;
    }
}

static void add_text_tokens(ps_automaton *a, uint32_t state, const ps_spellings *spellings,
                            ps_token_set *tokens)
{
    const size_t n_words = a->lexicon->n_words;
    for (int alphabet = 0; alphabet <= PS_N_ALPHABETS; alphabet++) {
        const int length = alphabet < PS_N_ALPHABETS ? free_length(a, state, alphabet) : -1;
        if (length < 0)
            walk_trie(a, state, &spellings->tries[alphabet], tokens);
        else if (length)
            ps_tokens_add_all(tokens, ps_spellings_up_to(spellings, n_words, alphabet, length),
                              n_words);
    }
    if (spellings == &a->lexicon->first)
        ps_tokens_add_all(tokens, spellings->silent, n_words);
}

static void find_tokens(ps_automaton *a, uint32_t state, const ps_spellings *spellings,
                        ps_token_set *tokens)
{
    const ps_lexicon *lexicon = a->lexicon;
    memset(tokens, 0, lexicon->n_words * sizeof *tokens);
    size_t n_items;
    const ps_item *items = ps_items_of(&a->states, state, &n_items);
    uint32_t excluded = PS_NO_ID;
    bool reads_text = false, reads_any = false;
    for (size_t i = 0; i < n_items; i++) {
        const ps_node *node = &a->network->nodes[items[i].node];
        reads_text |= node->kind == PS_NODE_BYTE;
        if (node->kind == PS_NODE_ACCEPT)
            ps_tokens_add_all(tokens, lexicon->ends, lexicon->n_words);
        if (node->kind == PS_NODE_TOKEN)
            ps_tokens_add(tokens, node->argument);
        if (node->kind == PS_NODE_NOT_TOKEN) { /* of two exclusions, each allows the other's */
            excluded = !reads_any || excluded == node->argument ? node->argument : PS_NO_ID;
            reads_any = true;
        }
    }
    if (reads_any) {
        const bool stays_out = excluded != PS_NO_ID && !ps_tokens_have(tokens, excluded);
        ps_tokens_add_all(tokens, lexicon->ordinary, lexicon->n_words);
        if (stays_out)
            tokens[excluded / 32] &= ~(1u << excluded % 32);
    }
    if (reads_text)
        add_text_tokens(a, state, spellings, tokens);
}

/* A mask is kept as all its words or, if that is shorter, as the index and value of each word that
 * isn't 0. */
static uint32_t keep_mask(ps_automaton *a, const ps_token_set *tokens, uint32_t *pairs)
{
    const size_t n_words = a->lexicon->n_words;
    size_t size = 0;
    for (size_t i = 0; i < n_words; i++) {
        if (!tokens[i])
            continue;
        if (size + 2 >= n_words)
            return ps_automaton_intern(a, &a->masks, tokens, n_words * sizeof *tokens);
        pairs[size++] = i;
        pairs[size++] = tokens[i];
    }
    return ps_automaton_intern(a, &a->masks, pairs, size * sizeof *pairs);
}

void ps_automaton_allow(ps_automaton *a, uint32_t state, const ps_spellings *spellings,
                        ps_token_set *allowed)
{
    const size_t n_words = a->lexicon->n_words;
    const bool is_first = spellings == &a->lexicon->first;
    state = ps_automaton_twin(a, state);
    uint32_t mask = a->facts[state].masks[is_first];
    if (mask == PS_NO_ID) {
        find_tokens(a, state, spellings, a->tokens);
        mask = keep_mask(a, a->tokens, a->tokens + n_words);
    }
    if (a->fault)
        return;
    a->facts[state].masks[is_first] = mask;
    if (!allowed)
        return;

    const uint32_t *words = ps_interner_get(&a->masks, mask);
    const size_t size = a->masks.entries[mask].size / sizeof *words;
    if (size == n_words)
        ps_tokens_add_all(allowed, words, n_words);
    else
        for (size_t i = 0; i < size; i += 2)
            allowed[words[i]] |= words[i + 1];
}
