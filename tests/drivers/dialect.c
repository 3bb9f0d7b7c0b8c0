/* Runs a model's dialect for the Python tests, a request on each line of standard input:
 *   {"folder": MODEL, "source": TEMPLATE, "messages": [...], and the other members of
 *    ps_conversation, with switches as booleans and tool_choice as OpenAI's word or a tool's name,
 *    "replies": [[TEXT or [SPECIAL_TOKEN], ...], ...]   each is parsed, cut as given
 *    "answer": GBNF      its rule "root" is the answer
 *    "accepts": [TEXT, ...]   each is tried against the reply's grammar
 *    "walks": N}         makes up N replies that the grammar allows, and parses them
 * Each gets one line with "traits" and "prompt" or "error", and "replies", "accepts" and "walks".
 * A parsed reply is a list of [KIND, TEXT, the number of the chunk that gave it]. The tokenizer's
 * token 0 ends a reply. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/token_sets.h"
#include "text/dialect.h"
#include "text/grammar.h"

enum { END_TOKEN = 0, MAX_WALK_TOKENS = 1500 };

typedef struct {
    json_object *request, *reply;
    ps_tokenizer *tokenizer;
    ps_chat_template *chat;
    ps_dialect *dialect;
    ps_grammars *grammars;
    ps_conversation conversation;
    ps_buffer prompt, gbnf;
    json_object *pieces; /* of the reply being parsed */
    size_t chunk;
} session;

static json_object *new_text(const char *text, size_t size)
{
    return json_object_new_string_len(text ? text : "", (int)size);
}

static json_object *add_list(json_object *object, const char *key)
{
    json_object *list = json_object_new_array();
    json_object_object_add(object, key, list);
    return list;
}

static ps_switch read_switch(json_object *request, const char *key)
{
    const json_object *value = ps_json_get(request, key);
    if (!value)
        return PS_SWITCH_DEFAULT;
    return json_object_get_boolean(value) ? PS_SWITCH_ON : PS_SWITCH_OFF;
}

static ps_conversation read_conversation(json_object *request)
{
    static const char *const words[] = {"auto", "none", "required"};
    const char *choice = ps_json_get_string(request, "tool_choice");
    size_t index = 0;
    while (choice && index < PS_COUNT(words) && strcmp(choice, words[index]) != 0)
        index++;
    return (ps_conversation){
        .messages = ps_json_get(request, "messages"),
        .tools = ps_json_get(request, "tools"),
        .template_variables = ps_json_get(request, "template_variables"),
        .tool_choice = (ps_tool_choice)index,
        .tool_name = choice,
        .one_call_at_most = read_switch(request, "one_call_at_most") == PS_SWITCH_ON,
        .thinking = read_switch(request, "thinking"),
        .effort = ps_json_get_string(request, "effort"),
        .add_generation_prompt = read_switch(request, "add_generation_prompt"),
        .continue_final_message = read_switch(request, "continue_final_message"),
        .reasoning_stays_in_text = read_switch(request, "reasoning_stays_in_text") == PS_SWITCH_ON,
    };
}

static void describe(session *run)
{
    const ps_dialect_traits traits = ps_dialect_describe(run->dialect);
    json_object *object = json_object_new_object();
    json_object_object_add(object, "name", json_object_new_string(traits.name));
    json_object_object_add(object, "call_token", json_object_new_int(traits.call_token));
    if (traits.reasoning_end)
        json_object_object_add(object, "reasoning_end",
                               json_object_new_string(traits.reasoning_end));
    json_object_object_add(run->reply, "traits", object);
}

/* ---- Parsing ---- */

static void take_piece(void *user, ps_piece_kind kind, const char *text, size_t size)
{
    static const char *const kinds[] = {"text", "reasoning", "call", "arguments"};
    session *run = user;
    json_object *piece = json_object_new_array();
    json_object_array_add(piece, json_object_new_string(kinds[kind]));
    json_object_array_add(piece, new_text(text, size));
    json_object_array_add(piece, json_object_new_uint64(run->chunk));
    json_object_array_add(run->pieces, piece);
}

static void parse(session *run, json_object *chunks, json_object *results)
{
    run->pieces = json_object_new_array();
    json_object_array_add(results, run->pieces);
    ps_reply_parser *parser =
        ps_reply_parser_create(run->dialect, &run->conversation, &run->prompt, take_piece, run);
    for (run->chunk = 0; run->chunk < ps_json_length(chunks); run->chunk++) {
        json_object *chunk = json_object_array_get_idx(chunks, run->chunk);
        const bool is_special = ps_json_length(chunk);
        json_object *text = is_special ? json_object_array_get_idx(chunk, 0) : chunk;
        ps_reply_parser_push(parser, json_object_get_string(text),
                             (size_t)json_object_get_string_len(text), is_special);
    }
    ps_reply_parser_finish(parser);
    ps_reply_parser_destroy(parser);
}

/* ---- The grammar ---- */

static ps_status start_matcher(session *run, ps_matcher **matcher, ps_error *error)
{
    return ps_matcher_create(run->grammars, run->gbnf.data, run->gbnf.size, PS_REPLY_RULE, false,
                             matcher, error);
}

static ps_status try_text(session *run, json_object *text, json_object *results, ps_error *error)
{
    int32_t *ids;
    size_t n_ids;
    PS_TRY(ps_tokenizer_encode(run->tokenizer, json_object_get_string(text),
                               (size_t)json_object_get_string_len(text), false, &ids, &n_ids,
                               error));
    ps_matcher *matcher = NULL;
    const ps_status status = start_matcher(run, &matcher, error);
    bool is_accepted = status == PS_OK;
    for (size_t i = 0; is_accepted && i <= n_ids; i++)
        is_accepted = ps_matcher_accept(matcher, i < n_ids ? ids[i] : END_TOKEN, error) == PS_OK;
    json_object_array_add(results, json_object_new_boolean(is_accepted));
    ps_matcher_destroy(matcher);
    free(ids);
    return status;
}

/* Picks among the allowed tokens. Markers and punctuation weigh more, so that replies end. */
static int32_t draw(const session *run, const ps_token_set *allowed, unsigned *seed)
{
    int32_t chosen = -1, total = 0;
    ps_buffer bytes = {0};
    for (int32_t id = 0; id < ps_tokenizer_size(run->tokenizer); id++) {
        const size_t bits = 8 * sizeof *allowed;
        if (!(allowed[id / bits] >> id % bits & 1))
            continue;
        ps_buffer_truncate(&bytes, 0);
        ps_tokenizer_token_bytes(run->tokenizer, id, &bytes);
        const int32_t weight = bytes.size > 1 || strchr("\"]}", bytes.data[0]) ? 30 : 1;
        total += weight;
        if (rand_r(seed) % total < weight)
            chosen = id;
    }
    ps_buffer_free(&bytes);
    return chosen;
}

/* Parses the reply if it ends in time. */
static ps_status walk(session *run, unsigned seed, json_object *results, ps_error *error)
{
    ps_matcher *matcher;
    PS_TRY(start_matcher(run, &matcher, error));
    ps_detokenizer *detokenizer = ps_detokenizer_create(run->tokenizer, true, false);
    json_object *chunks = json_object_new_array();
    ps_buffer text = {0};
    ps_status status = PS_OK;
    int32_t token = -1;
    for (int i = 0; status == PS_OK && token != END_TOKEN && i < MAX_WALK_TOKENS; i++) {
        ps_token_set *allowed = ps_token_set_create(ps_tokenizer_size(run->tokenizer));
        status = ps_matcher_allow(matcher, allowed, error);
        token = draw(run, allowed, &seed);
        free(allowed);
        if (status == PS_OK)
            status = ps_matcher_accept(matcher, token, error);
        if (status == PS_OK && token != END_TOKEN)
            ps_detokenizer_push(detokenizer, token, &text);
    }
    json_object_array_add(chunks, new_text(text.data, text.size));
    if (token == END_TOKEN)
        parse(run, chunks, results);
    json_object_put(chunks);
    ps_buffer_free(&text);
    ps_detokenizer_destroy(detokenizer);
    ps_matcher_destroy(matcher);
    return status;
}

static ps_status use_grammar(session *run, ps_error *error)
{
    const char *answer = ps_json_get_string(run->request, "answer");
    ps_buffer_append_text(&run->gbnf, answer ? answer : "");
    PS_TRY(ps_conversation_grammar(run->dialect, &run->conversation, &run->prompt,
                                   answer ? "root" : NULL, &run->gbnf, error));
    PS_TRY(ps_grammars_create(run->tokenizer, ps_tokenizer_size(run->tokenizer),
                              &(int32_t){END_TOKEN}, 1, &run->grammars, error));
    json_object *texts = ps_json_get(run->request, "accepts");
    json_object *accepts = add_list(run->reply, "accepts"), *walks = add_list(run->reply, "walks");
    for (size_t i = 0; i < ps_json_length(texts); i++)
        PS_TRY(try_text(run, json_object_array_get_idx(texts, i), accepts, error));
    for (int i = 0; i < json_object_get_int(ps_json_get(run->request, "walks")); i++)
        PS_TRY(walk(run, (unsigned)i, walks, error));
    return PS_OK;
}

/* ---- Requests ---- */

static ps_status serve(session *run, ps_error *error)
{
    const char *folder = ps_json_get_string(run->request, "folder");
    const char *source = ps_json_get_string(run->request, "source");
    PS_TRY(ps_tokenizer_load(folder, &run->tokenizer, error));
    PS_TRY(ps_chat_template_load_source(folder, source, source ? strlen(source) : 0, &run->chat,
                                        error));
    PS_TRY(ps_dialect_create(run->chat, run->tokenizer, &run->dialect, error));
    describe(run);
    run->conversation = read_conversation(run->request);
    PS_TRY(ps_conversation_render(run->dialect, &run->conversation, &run->prompt, error));
    json_object_object_add(run->reply, "prompt", new_text(run->prompt.data, run->prompt.size));

    json_object *replies = ps_json_get(run->request, "replies");
    json_object *results = add_list(run->reply, "replies");
    for (size_t i = 0; i < ps_json_length(replies); i++)
        parse(run, json_object_array_get_idx(replies, i), results);
    if (ps_json_get(run->request, "accepts") || ps_json_get(run->request, "walks"))
        return use_grammar(run, error);
    return PS_OK;
}

static void answer(const char *line, size_t size)
{
    session run = {.reply = json_object_new_object()};
    ps_error error;
    if (ps_json_parse(line, size, &run.request, &error) != PS_OK || serve(&run, &error) != PS_OK) {
        json_object_object_add(run.reply, "error", json_object_new_string(error.message));
        json_object_object_add(run.reply, "code", json_object_new_int(error.code));
    }
    puts(ps_json_text(run.reply));
    fflush(stdout);
    ps_grammars_destroy(run.grammars);
    ps_dialect_destroy(run.dialect);
    ps_chat_template_destroy(run.chat);
    ps_tokenizer_destroy(run.tokenizer);
    ps_buffer_free(&run.prompt);
    ps_buffer_free(&run.gbnf);
    json_object_put(run.request);
    json_object_put(run.reply);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;)
        answer(line, (size_t)size - 1);
    free(line);
    return 0;
}
