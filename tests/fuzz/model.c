/* The made-up tokenizer, templates and readouts that grammars, replies and requests need. */
#include "models/model.h"
#include "fuzz.h"
#include "models/readout.h"
#include "text/dialect/forms.h"

static void write_tokenizer(ps_buffer *json)
{
    static const char *const special[] = {"<end>", "<tool_call>", "[TOOL_CALLS]", "<|channel|>"};
    static const char *const words[] = {"true", "null", "ab",   "abc",   "12",    "  ",  "é",
                                        "語",   "\\\"", "\\\\", "\\\":", "\\\"}", "},{", "\\n"};
    int id = 0;
    ps_buffer_append_text(json, "{\"added_tokens\": [");
    for (size_t i = 0; i < PS_COUNT(special); i++)
        ps_buffer_printf(json,
                         "%s{\"id\": %d, \"content\": \"%s\", \"special\": true, \"lstrip\": false,"
                         "\"rstrip\": false, \"single_word\": false, \"normalized\": false}",
                         i ? "," : "", id++, special[i]);
    ps_buffer_append_text(json, "], \"decoder\": {\"type\": \"ByteFallback\"}, \"model\": {"
                                "\"byte_fallback\": true, \"merges\": [\"a b\"], \"vocab\": {");
    id = 0;
    for (size_t i = 0; i < PS_COUNT(special); i++)
        ps_buffer_printf(json, "\"%s\": %d,", special[i], id++);
    for (size_t i = 0; i < PS_COUNT(words); i++)
        ps_buffer_printf(json, "\"%s\": %d,", words[i], id++);
    for (int byte = ' '; byte <= '~'; byte++)
        if (byte != '"' && byte != '\\')
            ps_buffer_printf(json, "\"%c\": %d,", byte, id++);
    for (int byte = 0; byte < 256; byte++)
        ps_buffer_printf(json, "\"<0x%02X>\": %d%s", byte, id++, byte < 255 ? "," : "}}}");
}

const ps_tokenizer *fuzz_model_tokenizer(void)
{
    static ps_tokenizer *tokenizer;
    if (tokenizer)
        return tokenizer;
    ps_buffer json = {0};
    ps_error error;
    write_tokenizer(&json);
    fuzz_write("tokenizer.json", ps_slice_of_buffer(&json));
    ps_buffer_free(&json);
    REQUIRE_OK(ps_tokenizer_load(fuzz_folder(), &tokenizer, &error));
    return tokenizer;
}

/* A template that shows the signs of the two forms. Without a form of calls it has no tools. */
static ps_dialect *create_dialect(const ps_call_form *calls, const ps_reasoning_form *reasoning)
{
    ps_buffer source = {0};
    ps_buffer_printf(&source, "{# %s #}", reasoning->sign ? reasoning->sign : "");
    ps_buffer_append_text(&source, "{% for m in messages %}<{{ m.role }}>{{ m.content }}");
    if (calls->name)
        ps_buffer_printf(&source,
                         "{%% if m.tool_calls %%}{%% raw %%}%s{%% endraw %%}"
                         "{{ m.tool_calls | tojson }}{%% endif %%}",
                         calls->sign);
    ps_buffer_printf(&source, "{%% endfor %%}%s{{ '<assistant>' if add_generation_prompt }}",
                     calls->name ? "{{ tools | tojson if tools }}" : "");
    ps_chat_template *chat;
    ps_dialect *dialect;
    ps_error error;
    REQUIRE_OK(
        ps_chat_template_load_source(fuzz_folder(), source.data, source.size, &chat, &error));
    REQUIRE_OK(ps_dialect_create(chat, fuzz_model_tokenizer(), &dialect, &error));
    REQUIRE(!calls->name || !strcmp(ps_dialect_describe(dialect).name, calls->name));
    ps_buffer_free(&source);
    return dialect;
}

ps_dialect *fuzz_model_dialect(ps_slice names)
{
    enum { MAX_FORMS = 32 };
    static ps_dialect *dialects[MAX_FORMS][MAX_FORMS];
    size_t calls = 0, reasoning = 0;
    while (ps_call_forms[calls].name && !fuzz_has(names, ps_call_forms[calls].name))
        calls++;
    while (ps_reasoning_forms[reasoning].sign &&
           !fuzz_has(names, ps_reasoning_forms[reasoning].sign))
        reasoning++;
    REQUIRE(calls < MAX_FORMS && reasoning < MAX_FORMS);
    ps_dialect **dialect = &dialects[calls][reasoning];
    if (!*dialect)
        *dialect = create_dialect(&ps_call_forms[calls], &ps_reasoning_forms[reasoning]);
    return *dialect;
}

/* Routes ask a model for nothing but its readout, so that stands for the model. The linker sends
 * the calls of ps_model_readout here. */
const ps_readout *readout_of(const ps_model *model) __asm__("__wrap_ps_model_readout");

const ps_readout *readout_of(const ps_model *model)
{
    return (const ps_readout *)model;
}

ps_model *fuzz_model_for(ps_use use, ps_slice names)
{
    enum { VECTOR_SIZE = 200 }; /* more than the server turns into base64 at once */
    static const char prompts_text[] = "{\"query\": \"Q: \", \"document\": null}";
    static json_object *prompts;
    static ps_readout readout;
    ps_error error;
    if (use == PS_USE_GENERATE)
        return NULL;
    if (!prompts)
        REQUIRE_OK(ps_json_parse(prompts_text, strlen(prompts_text), &prompts, &error));
    readout = (ps_readout){.ranks = use == PS_USE_RERANK,
                           .size = use == PS_USE_RERANK ? 1 : VECTOR_SIZE,
                           .prompts = prompts,
                           .lowers_case = fuzz_has(names, "uncased")};
    if (readout.ranks && fuzz_has(names, "question")) {
        static char before[] = "Is ", between[] = " in ", after[] = "?<end>";
        memcpy(readout.question, (char *[]){before, between, after}, sizeof readout.question);
    }
    return (ps_model *)&readout;
}
