/* The targets for Jinja, GBNF and JSON Schema. */
#include "engine/token_sets.h"
#include "fuzz.h"
#include "text/grammar.h"
#include "text/grammar/lexicon.h"
#include "text/jinja/jinja.h"
#include "text/schema.h"

bool fuzz_jinja(const ps_slice *parts)
{
    const ps_slice given = parts[1].data ? parts[1] : ps_slice_of("{}");
    json_object *variables = NULL;
    ps_jinja *jinja = NULL;
    ps_buffer output = {0};
    ps_error error;
    const bool was_taken =
        fuzz_is_utf8(given) &&
        ps_json_parse_object("variables", given.data, given.size, &variables, &error) == PS_OK &&
        fuzz_took(ps_jinja_create(parts[0].data, parts[0].size, &jinja, &error), &error) &&
        fuzz_took(ps_jinja_render(jinja, variables, variables, &output, &error), &error);
    REQUIRE(was_taken || output.size == 0);
    REQUIRE(fuzz_is_utf8(ps_slice_of_buffer(&output)));
    ps_buffer_free(&output);
    ps_jinja_destroy(jinja);
    json_object_put(variables);
    return was_taken;
}

static void require_limit(const ps_error *error)
{
    if (!strstr(error->message, "limit"))
        fuzz_fail(__FILE__, __LINE__, error->message);
}

/* One of the allowed tokens, or -1. Those that close something weigh more, so that texts end. */
static int32_t draw(const ps_token_set *allowed, unsigned *seed)
{
    const ps_tokenizer *tokenizer = fuzz_model_tokenizer();
    const int32_t closers[] = {FUZZ_END_TOKEN, ps_tokenizer_find(tokenizer, "\""),
                               ps_tokenizer_find(tokenizer, "]"),
                               ps_tokenizer_find(tokenizer, "}")};
    for (size_t i = 0; i < PS_COUNT(closers); i++)
        if (ps_tokens_have(allowed, closers[i]) && rand_r(seed) % 3 == 0)
            return closers[i];
    const int32_t size = ps_tokenizer_size(tokenizer), start = rand_r(seed) % size;
    for (int32_t i = 0; i < size; i++)
        if (ps_tokens_have(allowed, (start + i) % size))
            return (start + i) % size;
    return -1;
}

/* Follows the masks, which must leave a way on and agree with what is accepted. True at the end. */
static bool walk(ps_matcher *matcher, unsigned seed, ps_buffer *text)
{
    enum { MAX_TOKENS = 48 };
    const ps_tokenizer *tokenizer = fuzz_model_tokenizer();
    const int32_t size = ps_tokenizer_size(tokenizer);
    ps_token_set *allowed = ps_token_set_create(size);
    REQUIRE(allowed);
    ps_error error;
    bool is_going = true;
    int32_t token = -1;
    for (int i = 0; is_going && token != FUZZ_END_TOKEN && i < MAX_TOKENS; i++) {
        memset(allowed, 0, ps_token_set_bytes(size));
        is_going = fuzz_took(ps_matcher_allow(matcher, allowed, &error), &error);
        if (!is_going)
            break;
        token = draw(allowed, &seed);
        REQUIRE(token >= 0);
        is_going = fuzz_took(ps_matcher_accept(matcher, token, &error), &error);
        if (token != FUZZ_END_TOKEN)
            ps_tokenizer_token_bytes(tokenizer, token, text);
    }
    if (!is_going)
        require_limit(&error);
    free(allowed);
    return is_going && token == FUZZ_END_TOKEN;
}

/* `ended` gets a text that the grammar matches, if the walk finds one. */
static ps_status compile_and_walk(ps_slice gbnf, ps_buffer *ended, ps_error *error)
{
    const ps_tokenizer *tokenizer = fuzz_model_tokenizer();
    ps_grammars *grammars; /* not shared, since its cache would tie an input to those before it */
    REQUIRE(ps_grammars_create(tokenizer, ps_tokenizer_size(tokenizer), &(int32_t){FUZZ_END_TOKEN},
                               1, &grammars, error) == PS_OK);
    ps_matcher *matcher = NULL;
    const ps_status status =
        ps_matcher_create(grammars, gbnf.data, gbnf.size, "root", false, &matcher, error);
    if (fuzz_took(status, error) && !walk(matcher, (unsigned)gbnf.size, ended))
        ps_buffer_truncate(ended, 0);
    ps_matcher_destroy(matcher);
    ps_grammars_destroy(grammars);
    return status;
}

bool fuzz_grammar(const ps_slice *parts)
{
    ps_buffer text = {0};
    ps_error error;
    const bool was_taken = compile_and_walk(parts[0], &text, &error) == PS_OK;
    ps_buffer_free(&text);
    return was_taken;
}

/* A schema's grammar compiles, and matches only JSON. */
bool fuzz_schema(const ps_slice *parts)
{
    json_object *schema = NULL;
    ps_buffer gbnf = {0}, text = {0};
    ps_error error;
    const bool was_taken =
        fuzz_is_utf8(parts[0]) &&
        ps_json_parse(parts[0].data, parts[0].size, &schema, &error) == PS_OK &&
        fuzz_took(ps_schema_to_gbnf(schema, schema, "root", &gbnf, &error), &error);
    if (was_taken && compile_and_walk(ps_slice_of_buffer(&gbnf), &text, &error) != PS_OK)
        require_limit(&error);
    if (text.size)
        fuzz_require_json(ps_slice_of_buffer(&text));
    ps_buffer_free(&text);
    ps_buffer_free(&gbnf);
    json_object_put(schema);
    return was_taken;
}
