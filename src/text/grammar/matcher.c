/* The cache of compiled grammars, and the matchers that share them. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/hash.h"
#include "text/grammar.h"
#include "text/grammar/automaton.h"

enum {
    MAX_IDLE_GRAMMARS = 256,
    MAX_IDLE_BYTES = 256 << 20,
    MAX_BUSY_BYTES = 1 << 30,
    /* A matcher may save up so many steps of work, and earns so many with each token. */
    MAX_STEPS = 30000000,
    STEPS_PER_TOKEN = 1000000,
};

typedef struct grammar {
    ps_buffer key; /* the start rule, a zero and the text */
    uint32_t key_hash;
    ps_network network;
    atomic_size_t size_bytes;

    /* Under the cache's lock: */
    struct grammar *older;
    size_t n_matchers;

    pthread_mutex_t lock;    /* for all its automata */
    ps_automaton *automaton; /* the newest, of which the grammar itself is one user */
} grammar;

struct ps_grammars {
    ps_lexicon lexicon;
    pthread_mutex_t lock; /* never held while a grammar is compiled, used or freed */
    grammar *newest;      /* in the order of their last use */
};

struct ps_matcher {
    ps_grammars *grammars;
    grammar *grammar;
    ps_automaton *automaton; /* NULL before the first call */
    uint32_t state;
    const ps_spellings *spellings; /* of the next token */
    int64_t steps_left;
};

static void destroy_grammars(grammar *list)
{
    while (list) {
        grammar *older = list->older;
        ps_automaton_destroy(list->automaton);
        ps_network_free(&list->network);
        ps_buffer_free(&list->key);
        pthread_mutex_destroy(&list->lock);
        free(list);
        list = older;
    }
}

ps_status ps_grammars_create(const ps_tokenizer *tokenizer, int32_t vocab_size,
                             const int32_t *end_ids, size_t n_end_ids, ps_grammars **grammars,
                             ps_error *error)
{
    *grammars = calloc(1, sizeof **grammars);
    if (!*grammars)
        return PS_FAIL_MEMORY(error);
    pthread_mutex_init(&(*grammars)->lock, NULL);
    const ps_status status =
        ps_lexicon_build(&(*grammars)->lexicon, tokenizer, vocab_size, end_ids, n_end_ids, error);
    if (status != PS_OK) {
        ps_grammars_destroy(*grammars);
        *grammars = NULL;
    }
    return status;
}

void ps_grammars_destroy(ps_grammars *grammars)
{
    if (!grammars)
        return;
    destroy_grammars(grammars->newest);
    ps_lexicon_free(&grammars->lexicon);
    pthread_mutex_destroy(&grammars->lock);
    free(grammars);
}

/* Reports the automaton's fault, and clears it for the next user. */
static ps_status take_fault(ps_automaton *automaton, ps_error *error)
{
    const ps_automaton_fault fault = automaton->fault;
    automaton->fault = PS_FAULT_NONE;
    if (fault == PS_FAULT_MEMORY)
        return PS_FAIL_MEMORY(error);
    if (fault == PS_FAULT_NONE)
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_ARGUMENT,
                   "the grammar is too ambiguous or too large: it needs more %s than the limit",
                   fault == PS_FAULT_WORK ? "work for a token" : "memory");
}

static void measure(grammar *g)
{
    g->size_bytes =
        g->key.capacity + ps_network_bytes(&g->network) + ps_automaton_bytes(g->automaton);
}

/* Also finds the first mask, which spares the thread that decodes. */
static ps_status compile(grammar *g, const ps_matcher *matcher, ps_slice gbnf, const char *start,
                         ps_error *error)
{
    const ps_lexicon *lexicon = &matcher->grammars->lexicon;
    PS_TRY(ps_network_parse(&g->network, lexicon, gbnf, start, error));
    ps_automaton *automaton = g->automaton = ps_automaton_create(&g->network, lexicon);
    if (!automaton)
        return PS_FAIL_MEMORY(error);
    automaton->n_users = 1;
    automaton->work_left = MAX_STEPS;
    ps_automaton_allow(automaton, ps_automaton_start(automaton), matcher->spellings, NULL);
    measure(g);
    return take_fault(automaton, error);
}

/* Takes the cached grammar with the same key as `wanted`. Failing that, `wanted` itself if it is
 * compiled and there is room. Else NULL. */
static grammar *acquire(ps_grammars *grammars, grammar *wanted)
{
    pthread_mutex_lock(&grammars->lock);
    size_t busy_bytes = wanted->size_bytes;
    grammar **link = &grammars->newest, *found;
    for (; (found = *link); link = &found->older) {
        if (found->key_hash == wanted->key_hash && found->key.size == wanted->key.size &&
            !memcmp(found->key.data, wanted->key.data, wanted->key.size)) {
            *link = found->older;
            break;
        }
        busy_bytes += found->n_matchers ? found->size_bytes : 0;
    }
    if (!found && wanted->automaton && busy_bytes <= MAX_BUSY_BYTES)
        found = wanted;
    if (found) {
        found->older = grammars->newest;
        grammars->newest = found;
        found->n_matchers++;
    }
    pthread_mutex_unlock(&grammars->lock);
    return found;
}

/* Also drops the idle grammars that no longer fit. */
static void release(ps_grammars *grammars, grammar *released)
{
    pthread_mutex_lock(&grammars->lock);
    released->n_matchers--;
    grammar *dropped = NULL;
    size_t n_idle = 0, idle_bytes = 0;
    for (grammar **link = &grammars->newest, *g; (g = *link);) {
        if (!g->n_matchers &&
            (++n_idle > MAX_IDLE_GRAMMARS || (idle_bytes += g->size_bytes) > MAX_IDLE_BYTES)) {
            *link = g->older;
            g->older = dropped;
            dropped = g;
        } else {
            link = &g->older;
        }
    }
    pthread_mutex_unlock(&grammars->lock);
    destroy_grammars(dropped);
}

static ps_status find_grammar(ps_matcher *matcher, ps_slice gbnf, const char *start,
                              ps_error *error)
{
    grammar *g = calloc(1, sizeof *g);
    if (!g)
        return PS_FAIL_MEMORY(error);
    pthread_mutex_init(&g->lock, NULL);
    ps_buffer_append(&g->key, start, strlen(start) + 1);
    ps_slice_append(&g->key, gbnf);
    g->key_hash = ps_hash_bytes(0, g->key.data, g->key.size);

    ps_status status = g->key.failed ? PS_FAIL_MEMORY(error) : PS_OK;
    if (status == PS_OK && !(matcher->grammar = acquire(matcher->grammars, g))) {
        status = compile(g, matcher, gbnf, start, error);
        if (status == PS_OK && !(matcher->grammar = acquire(matcher->grammars, g)))
            status = PS_FAIL(error, PS_ERROR_MEMORY, "the grammars in use take more than %d MiB",
                             MAX_BUSY_BYTES >> 20);
    }
    if (matcher->grammar != g)
        destroy_grammars(g);
    return status;
}

ps_status ps_matcher_create(ps_grammars *grammars, const char *gbnf, size_t size, const char *start,
                            bool starts_text, ps_matcher **matcher, ps_error *error)
{
    *matcher = NULL;
    if (size > PS_GRAMMAR_MAX_BYTES)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the grammar has %zu bytes, and the limit is %d",
                       size, PS_GRAMMAR_MAX_BYTES);
    ps_matcher *made = calloc(1, sizeof *made);
    if (!made)
        return PS_FAIL_MEMORY(error);
    const ps_lexicon *lexicon = &grammars->lexicon;
    made->grammars = grammars;
    made->spellings = starts_text && lexicon->first_differs ? &lexicon->first : &lexicon->middle;
    made->steps_left = MAX_STEPS;
    const ps_status status = find_grammar(made, (ps_slice){size ? gbnf : "", size}, start, error);
    if (status == PS_OK)
        *matcher = made;
    else
        free(made);
    return status;
}

static void leave(ps_automaton *automaton)
{
    if (automaton && !--automaton->n_users)
        ps_automaton_destroy(automaton);
}

void ps_matcher_destroy(ps_matcher *matcher)
{
    if (!matcher)
        return;
    if (matcher->automaton) {
        pthread_mutex_lock(&matcher->grammar->lock);
        leave(matcher->automaton);
        pthread_mutex_unlock(&matcher->grammar->lock);
    }
    release(matcher->grammars, matcher->grammar);
    free(matcher);
}

/* Brings the matcher to its grammar's newest automaton, after replacing one that is full. The old
 * one is freed when its last matcher has left. */
static ps_status enter(ps_matcher *matcher, ps_error *error)
{
    grammar *g = matcher->grammar;
    if (ps_automaton_bytes(g->automaton) > PS_AUTOMATON_FULL_BYTES) {
        ps_automaton *empty = ps_automaton_create(&g->network, &matcher->grammars->lexicon);
        if (!empty)
            return PS_FAIL_MEMORY(error);
        leave(g->automaton);
        g->automaton = empty;
        empty->n_users = 1;
    }
    ps_automaton *automaton = g->automaton;
    automaton->work_left = matcher->steps_left;
    if (matcher->automaton == automaton)
        return PS_OK;
    const uint32_t state = matcher->automaton
                               ? ps_automaton_import(automaton, matcher->automaton, matcher->state)
                               : ps_automaton_start(automaton);
    PS_TRY(take_fault(automaton, error));
    leave(matcher->automaton);
    automaton->n_users++;
    matcher->automaton = automaton;
    matcher->state = state;
    return PS_OK;
}

static ps_status settle(ps_matcher *matcher, ps_error *error)
{
    matcher->steps_left = matcher->automaton->work_left;
    measure(matcher->grammar);
    return take_fault(matcher->automaton, error);
}

ps_status ps_matcher_allow(ps_matcher *matcher, ps_token_set *allowed, ps_error *error)
{
    pthread_mutex_lock(&matcher->grammar->lock);
    ps_status status = enter(matcher, error);
    if (status == PS_OK) {
        ps_automaton_allow(matcher->automaton, matcher->state, matcher->spellings, allowed);
        status = settle(matcher, error);
    }
    pthread_mutex_unlock(&matcher->grammar->lock);
    return status;
}

static ps_status advance(ps_matcher *matcher, int32_t token, ps_error *error)
{
    const ps_lexicon *lexicon = &matcher->grammars->lexicon;
    PS_TRY(enter(matcher, error));
    uint32_t next = PS_DEAD_STATE;
    if (token >= 0 && token < lexicon->vocab_size)
        next =
            ps_automaton_read_token(matcher->automaton, matcher->state, matcher->spellings, token);
    PS_TRY(settle(matcher, error));
    if (next == PS_DEAD_STATE)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the grammar doesn't allow token %d here", token);
    matcher->state = next;
    matcher->spellings = &lexicon->middle;
    matcher->steps_left = PS_MIN(matcher->steps_left + STEPS_PER_TOKEN, MAX_STEPS);
    return PS_OK;
}

ps_status ps_matcher_accept(ps_matcher *matcher, int32_t token, ps_error *error)
{
    pthread_mutex_lock(&matcher->grammar->lock);
    const ps_status status = advance(matcher, token, error);
    pthread_mutex_unlock(&matcher->grammar->lock);
    return status;
}
