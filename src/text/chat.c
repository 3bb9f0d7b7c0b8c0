/* Finds a model's templates and special tokens by transformers' rules. */
#include "text/chat.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/jinja/jinja.h"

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

static ps_status add_config_template(ps_chat_template *chat, const char *name, json_object *source,
                                     ps_error *error)
{
    if (!name || !json_object_is_type(source, json_type_string))
        return PS_FAIL(error, PS_ERROR_FORMAT,
                       "chat_template must be a string, or a list of objects with a name and a "
                       "template");
    for (size_t i = 0; i < N_TEMPLATES; i++)
        if (!strcmp(name, template_names[i]))
            parse_template(&chat->templates[i], "tokenizer_config.json",
                           json_object_get_string(source),
                           (size_t)json_object_get_string_len(source));
    return PS_OK;
}

static ps_status add_config_templates(ps_chat_template *chat, json_object *templates,
                                      ps_error *error)
{
    if (json_object_is_type(templates, json_type_array)) {
        for (size_t i = 0; i < ps_json_length(templates); i++) {
            const json_object *entry = json_object_array_get_idx(templates, i);
            PS_TRY(add_config_template(chat, ps_json_get_string(entry, "name"),
                                       ps_json_get(entry, "template"), error));
        }
        return PS_OK;
    }
    if (!json_object_is_type(templates, json_type_object))
        return add_config_template(chat, template_names[TEMPLATE_DEFAULT], templates, error);
    json_object_iter entry;
    json_object_object_foreachC(templates, entry)
    {
        PS_TRY(add_config_template(chat, entry.key, entry.val, error));
    }
    return PS_OK;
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
    json_object *in_config = ps_json_get(config, "chat_template");
    const bool in_files = chat->templates[TEMPLATE_DEFAULT].is_present ||
                          chat->templates[TEMPLATE_TOOL_USE].is_present;
    *found = in_files || in_config;
    if (!in_files && in_config && add_config_templates(chat, in_config, error) != PS_OK)
        return ps_error_prefix(error, "%s", ps_path_join(folder, "tokenizer_config.json").text);
    return PS_OK;
}

/* ---- Special tokens ---- */

/* Takes over `value`. */
static ps_status set_default(ps_chat_template *chat, const char *name, json_object *value,
                             ps_error *error)
{
    if (json_object_object_add(chat->defaults, name, value) == 0)
        return PS_OK;
    json_object_put(value);
    return PS_FAIL_MEMORY(error);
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

static ps_status read_defaults(ps_chat_template *chat, const char *folder, json_object *config,
                               ps_error *error)
{
    chat->defaults = json_object_new_object();
    json_object *no = chat->defaults ? json_object_new_boolean(false) : NULL;
    if (!no)
        return PS_FAIL_MEMORY(error);
    PS_TRY(set_default(chat, "add_generation_prompt", no, error));
    PS_TRY(set_default(chat, "tools", NULL, error));
    PS_TRY(set_default(chat, "documents", NULL, error));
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
    json_object *config;
    bool found = source;
    ps_status status = ps_json_read_optional(folder, "tokenizer_config.json", &config, error);
    if (status == PS_OK)
        status = source ? use_source(*chat, source, size, error)
                        : read_templates(*chat, folder, config, &found, error);
    for (size_t i = 0; status == PS_OK && i < N_TEMPLATES; i++)
        if ((*chat)->templates[i].source.failed)
            status = PS_FAIL_MEMORY(error);
    if (status == PS_OK && found)
        status = read_defaults(*chat, folder, config, error);
    json_object_put(config);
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

ps_status ps_chat_template_render(const ps_chat_template *chat, json_object *variables,
                                  ps_buffer *prompt, ps_error *error)
{
    const named_template *template = choose_template(chat, ps_json_get(variables, "tools"));
    if (!template->is_present)
        ps_error_set(error, PS_ERROR_FORMAT, "none of the model's templates is named 'default'");
    else if (!template->jinja)
        *error = template->fault;
    else if (!ps_json_length(ps_json_get(variables, "messages")))
        ps_error_set(error, PS_ERROR_ARGUMENT, "messages must be a list of at least one message");
    else if (ps_jinja_render(template->jinja, chat->defaults, variables, prompt, error) == PS_OK)
        return PS_OK;
    return ps_error_prefix(error, "chat template");
}
