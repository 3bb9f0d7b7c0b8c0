/* Finds a model's templates and special tokens by transformers' rules. */
#include "text/chat.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_edit.h"
#include "text/jinja/jinja.h"
#include "text/tokenizer/gguf_keys.h"
#include "text/tokenizer/unicode.h"

typedef enum { TEMPLATE_DEFAULT, TEMPLATE_TOOL_USE, N_TEMPLATES } template_name;

static const char *const template_names[N_TEMPLATES] = {"default", "tool_use"};

/* A template that doesn't parse fails only when it is used, so the model still completes text. */
typedef struct {
    bool is_present;
    ps_buffer source;
    ps_jinja *jinja; /* NULL when `fault` says why not */
    ps_error fault;
} named_template;

struct ps_chat_template {
    named_template templates[N_TEMPLATES];
    json_object *defaults; /* the variables that a caller needn't give */
    const char *opening;   /* a token in `defaults` that every prompt must start with, or NULL */
};

/* ---- Templates ---- */

static void parse_template(named_template *template, const char *file, const char *source,
                           size_t size)
{
    ps_jinja_destroy(template->jinja);
    template->is_present = true;
    ps_buffer_truncate(&template->source, 0);
    ps_buffer_append(&template->source, source, size);
    if (ps_jinja_create(source, size, &template->jinja, &template->fault) != PS_OK)
        ps_error_prefix(&template->fault, "%s", file);
}

/* No fault of the template's, so it isn't kept for when the template is used. */
static bool lacked_memory(const named_template *template)
{
    return template->source.failed || (!template->jinja && template->fault.code == PS_ERROR_MEMORY);
}

static ps_status read_template_file(ps_chat_template *chat, template_name name, const char *folder,
                                    const char *file, ps_error *error)
{
    const ps_path path = ps_path_join(folder, file);
    if (!ps_path_exists(path.text))
        return PS_OK;
    ps_buffer source = {0};
    const ps_status status = ps_file_read_text(path.text, &source, error);
    if (status == PS_OK)
        parse_template(&chat->templates[name], file, source.data, source.size);
    ps_buffer_free(&source);
    return status;
}

static ps_status add_config_template(ps_chat_template *chat, const char *file, const char *name,
                                     json_object *source, ps_error *error)
{
    if (!name || !json_object_is_type(source, json_type_string))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "chat_template must be a string, or a list of objects with a name and a "
                       "template");
    for (size_t i = 0; i < N_TEMPLATES; i++)
        if (!strcmp(name, template_names[i]))
            parse_template(&chat->templates[i], file, json_object_get_string(source),
                           (size_t)json_object_get_string_len(source));
    return PS_OK;
}

static ps_status add_config_templates(ps_chat_template *chat, const char *file,
                                      json_object *templates, ps_error *error)
{
    if (json_object_is_type(templates, json_type_array)) {
        for (size_t i = 0; i < ps_json_length(templates); i++) {
            const json_object *entry = json_object_array_get_idx(templates, i);
            PS_TRY(add_config_template(chat, file, ps_json_get_string(entry, "name"),
                                       ps_json_get(entry, "template"), error));
        }
        return PS_OK;
    }
    if (!json_object_is_type(templates, json_type_object))
        return add_config_template(chat, file, template_names[TEMPLATE_DEFAULT], templates, error);
    json_object_iter entry;
    json_object_object_foreachC(templates, entry)
    {
        PS_TRY(add_config_template(chat, file, entry.key, entry.val, error));
    }
    return PS_OK;
}

static ps_status read_config_templates(ps_chat_template *chat, const char *folder, const char *file,
                                       const json_object *config, bool *found, ps_error *error)
{
    json_object *templates = ps_json_get(config, "chat_template");
    *found = templates;
    if (templates && add_config_templates(chat, file, templates, error) != PS_OK)
        return ps_error_prefix(error, "%s", ps_path_join(folder, file).text);
    return PS_OK;
}

/* Where a multimodal checkpoint's processor has it. */
static ps_status read_processor_template(ps_chat_template *chat, const char *folder, bool *found,
                                         ps_error *error)
{
    static const char file[] = "chat_template.json";
    json_object *config;
    PS_TRY(ps_json_read_optional(folder, file, &config, error));
    const ps_status status = read_config_templates(chat, folder, file, config, found, error);
    json_object_put(config);
    return status;
}

/* Any template file replaces all the templates of the config. */
static ps_status read_templates(ps_chat_template *chat, const char *folder,
                                const json_object *config, bool *found, ps_error *error)
{
    PS_TRY(read_template_file(chat, TEMPLATE_DEFAULT, folder, "chat_template.jinja", error));
    PS_TRY(read_template_file(chat, TEMPLATE_DEFAULT, folder,
                              "additional_chat_templates/default.jinja", error));
    PS_TRY(read_template_file(chat, TEMPLATE_TOOL_USE, folder,
                              "additional_chat_templates/tool_use.jinja", error));
    *found = chat->templates[TEMPLATE_DEFAULT].is_present ||
             chat->templates[TEMPLATE_TOOL_USE].is_present;
    if (!*found)
        PS_TRY(read_config_templates(chat, folder, "tokenizer_config.json", config, found, error));
    return *found ? PS_OK : read_processor_template(chat, folder, found, error);
}

/* ---- Special tokens ---- */

/* Takes over `value`. */
static ps_status set_default(ps_chat_template *chat, const char *name, json_object *value,
                             ps_error *error)
{
    return ps_json_add_or_null(chat->defaults, name, value) ? PS_OK : PS_FAIL_MEMORY(error);
}

/* A token is a string or {"content": ...}, and null unsets it. Switches such as add_bos_token
 * have similar names but aren't tokens. */
static ps_status set_token(ps_chat_template *chat, const char *name, json_object *token,
                           ps_error *error)
{
    json_object *text =
        json_object_is_type(token, json_type_object) ? ps_json_get(token, "content") : token;
    if (!token)
        json_object_object_del(chat->defaults, name);
    if (!json_object_is_type(text, json_type_string))
        return PS_OK;
    return set_default(chat, name, json_object_get(text), error);
}

static ps_status add_tokens(ps_chat_template *chat, json_object *file, ps_error *error)
{
    static const char suffix[] = "_token";
    json_object_iter member;
    if (!file)
        return PS_OK;
    json_object_object_foreachC(file, member)
    {
        const size_t size = strlen(member.key);
        if (size >= strlen(suffix) && !strcmp(member.key + size - strlen(suffix), suffix))
            PS_TRY(set_token(chat, member.key, member.val, error));
    }
    json_object *extra = ps_json_get(file, "extra_special_tokens");
    if (!json_object_is_type(extra, json_type_object))
        return PS_OK;
    json_object_object_foreachC(extra, member)
    {
        PS_TRY(set_token(chat, member.key, member.val, error));
    }
    return PS_OK;
}

static ps_status start_defaults(ps_chat_template *chat, ps_error *error)
{
    chat->defaults = json_object_new_object();
    json_object *no = chat->defaults ? json_object_new_boolean(false) : NULL;
    if (!no)
        return PS_FAIL_MEMORY(error);
    PS_TRY(set_default(chat, "add_generation_prompt", no, error));
    PS_TRY(set_default(chat, "tools", NULL, error));
    return set_default(chat, "documents", NULL, error);
}

static ps_status read_special_tokens(ps_chat_template *chat, const char *folder,
                                     json_object *config, ps_error *error)
{
    PS_TRY(add_tokens(chat, config, error));
    /* A config that lists its added tokens is of the newer kind, which has superseded the map. */
    if (ps_json_get(config, "added_tokens_decoder"))
        return PS_OK;
    json_object *map;
    PS_TRY(ps_json_read_optional(folder, "special_tokens_map.json", &map, error));
    const ps_status status = add_tokens(chat, map, error);
    json_object_put(map);
    return status;
}

/* ---- Folders and GGUF files ---- */

/* If `found` is set already, these keep the templates and read only the special tokens. */
static ps_status read_folder(ps_chat_template *chat, const char *folder, bool *found,
                             ps_error *error)
{
    json_object *config;
    PS_TRY(ps_json_read_optional(folder, "tokenizer_config.json", &config, error));
    ps_status status = *found ? PS_OK : read_templates(chat, folder, config, found, error);
    if (status == PS_OK && *found)
        status = read_special_tokens(chat, folder, config, error);
    json_object_put(config);
    return status;
}

/* A token that the file lacks prints as nothing, as it does in llama.cpp. */
static ps_status set_gguf_token(ps_chat_template *chat, const char *name, const ps_gguf_keys *keys,
                                int32_t id, ps_error *error)
{
    const ps_gguf_string spelling = ps_gguf_spelling(keys, id);
    const size_t size = ps_utf8_valid_size((ps_slice){spelling.bytes, spelling.size});
    json_object *text = json_object_new_string_len(spelling.bytes, (int)size);
    return text ? set_default(chat, name, text, error) : PS_FAIL_MEMORY(error);
}

static ps_status read_metadata(ps_chat_template *chat, const ps_gguf *gguf, bool *found,
                               ps_error *error)
{
    static const char *const template_keys[N_TEMPLATES] = {"tokenizer.chat_template",
                                                           "tokenizer.chat_template.tool_use"};
    const ps_config config = ps_gguf_config(gguf, error);
    const bool is_given = *found;
    for (size_t i = 0; i < N_TEMPLATES && !is_given; i++) {
        const char *source = ps_config_text(&config, template_keys[i], "");
        if (*source)
            parse_template(&chat->templates[i], template_keys[i], source, strlen(source));
        *found = *found || *source;
    }
    if (error->code != PS_OK || !*found)
        return error->code;
    ps_gguf_keys keys;
    PS_TRY(ps_gguf_read_keys(gguf, &keys, error));
    PS_TRY(set_gguf_token(chat, "bos_token", &keys, keys.bos, error));
    /* llama.cpp adds this token whatever the template prints, so some publishers take it out. */
    if (keys.adds_bos)
        chat->opening = ps_chat_template_token(chat, "bos_token");
    return set_gguf_token(chat, "eos_token", &keys, keys.eos, error);
}

static ps_status read_gguf(ps_chat_template *chat, const char *path, bool *found, ps_error *error)
{
    ps_gguf *gguf;
    PS_TRY(ps_gguf_open(path, &gguf, error));
    const ps_status status = read_metadata(chat, gguf, found, error);
    ps_gguf_destroy(gguf);
    return status;
}

/* ---- The interface ---- */

static ps_status use_source(ps_chat_template *chat, const char *source, size_t size,
                            ps_error *error)
{
    named_template *template = &chat->templates[TEMPLATE_DEFAULT];
    parse_template(template, "chat template", source, size);
    if (template->jinja)
        return PS_OK;
    *error = template->fault;
    if (error->code != PS_ERROR_MEMORY)
        error->code = PS_ERROR_ARGUMENT;
    return error->code;
}

ps_status ps_chat_template_load_source(const char *folder, const char *source, size_t size,
                                       ps_chat_template **chat, ps_error *error)
{
    *chat = calloc(1, sizeof **chat);
    if (!*chat)
        return PS_FAIL_MEMORY(error);
    bool found = source;
    ps_status status = start_defaults(*chat, error);
    if (status == PS_OK && source)
        status = use_source(*chat, source, size, error);
    if (status == PS_OK)
        status = (ps_path_is_gguf(folder) ? read_gguf : read_folder)(*chat, folder, &found, error);
    for (size_t i = 0; status == PS_OK && i < N_TEMPLATES; i++)
        if (lacked_memory(&(*chat)->templates[i]))
            status = PS_FAIL_MEMORY(error);
    if (status != PS_OK || !found) {
        ps_chat_template_destroy(*chat);
        *chat = NULL;
    }
    return status;
}

ps_status ps_chat_template_load(const char *folder, ps_chat_template **chat, ps_error *error)
{
    return ps_chat_template_load_source(folder, NULL, 0, chat, error);
}

void ps_chat_template_destroy(ps_chat_template *chat)
{
    if (!chat)
        return;
    for (size_t i = 0; i < N_TEMPLATES; i++) {
        ps_jinja_destroy(chat->templates[i].jinja);
        ps_buffer_free(&chat->templates[i].source);
    }
    json_object_put(chat->defaults);
    free(chat);
}

static const named_template *choose_template(const ps_chat_template *chat, bool has_tools)
{
    const bool for_tools = has_tools && chat->templates[TEMPLATE_TOOL_USE].is_present;
    return &chat->templates[for_tools ? TEMPLATE_TOOL_USE : TEMPLATE_DEFAULT];
}

static const char *source_of(const named_template *template)
{
    return template->source.data ? template->source.data : "";
}

const char *ps_chat_template_source(const ps_chat_template *chat)
{
    return source_of(choose_template(chat, false));
}

const char *ps_chat_template_tool_source(const ps_chat_template *chat)
{
    return source_of(choose_template(chat, true));
}

const char *ps_chat_template_token(const ps_chat_template *chat, const char *name)
{
    return ps_json_get_string(chat->defaults, name);
}

/* The prompt's own text starts at `start`. */
static ps_status put_opening(const char *opening, ps_buffer *prompt, size_t start, ps_error *error)
{
    const size_t size = strlen(opening), n_rendered = prompt->size - start;
    if (!size || (n_rendered >= size && !memcmp(prompt->data + start, opening, size)))
        return PS_OK;
    ps_buffer_append_text(prompt, opening);
    if (prompt->failed)
        return PS_FAIL_MEMORY(error);
    memmove(prompt->data + start + size, prompt->data + start, n_rendered);
    memcpy(prompt->data + start, opening, size);
    return PS_OK;
}

ps_status ps_chat_template_render(const ps_chat_template *chat, json_object *variables,
                                  ps_buffer *prompt, ps_error *error)
{
    const named_template *template = choose_template(chat, ps_json_get(variables, "tools"));
    const size_t start = prompt->size;
    if (!template->is_present)
        ps_error_set(error, PS_ERROR_FORMAT, "none of the model's templates is named 'default'");
    else if (!template->jinja)
        *error = template->fault;
    else if (!ps_json_length(ps_json_get(variables, "messages")))
        ps_error_set(error, PS_ERROR_ARGUMENT, "messages must be a list of at least one message");
    else if (ps_jinja_render(template->jinja, chat->defaults, variables, prompt, error) == PS_OK)
        return chat->opening ? put_opening(chat->opening, prompt, start, error) : PS_OK;
    return ps_error_prefix(error, "chat template");
}
