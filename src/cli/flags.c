#include "cli/flags.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <wordexp.h>

#include "base/setting.h"
#include "base/setting_llama.h"
#include "cli/advice.h"

/* One argument that starts with a dash: --name, --name=value, -n, -n=5 or -n5. */
typedef struct {
    char label[80];    /* as typed, without the value */
    const char *value; /* NULL when it isn't attached */
} typed_flag;

static typed_flag split_flag(const char *argument)
{
    const bool has_number = argument[1] != '-' && strspn(argument + 2, "-0123456789");
    const size_t size = has_number ? 2 : strcspn(argument, "=");
    typed_flag flag = {.value = argument[size] ? argument + size + !has_number : NULL};
    snprintf(flag.label, sizeof flag.label, "%.*s", (int)size, argument);
    return flag;
}

static bool takes_flag(const ps_command *command, const ps_setting *setting)
{
    return command->shows_settings ? setting->commands != NULL
                                   : ps_setting_is_flag_of(setting, command->name);
}

static bool takes_llama_flag(const ps_command *command, const ps_llama_flag *flag)
{
    return command->is_server || command->shows_settings ||
           (flag->shared_with && takes_flag(command, ps_setting_find(flag->shared_with)));
}

/* The command's flag that `name` is most likely a slip of, with its dashes, or no text. */
static ps_setting_words nearest_flag(const ps_command *command, const char *name)
{
    ps_setting_words nearest = {""}, spelling;
    int least = INT_MAX;
    for (const ps_setting *row = ps_setting_table; row->name; row++) {
        const int distance = ps_setting_distance(row, name);
        if (distance < least && takes_flag(command, row)) {
            least = distance;
            snprintf(nearest.text, sizeof nearest.text, "--%s", row->name);
        }
    }
    for (const ps_llama_flag *row = ps_llama_table; row->flags; row++) {
        const int distance = ps_llama_flag_distance(row, name, &spelling);
        if (distance < least && takes_llama_flag(command, row)) {
            least = distance;
            nearest = spelling;
        }
    }
    return nearest;
}

/* The setting that a flag of llama-server's stands for, or NULL. */
static const ps_setting *llama_setting(const ps_llama_flag *flag)
{
    if (flag->shared_with)
        return ps_setting_find(flag->shared_with);
    const ps_llama_rule *rule = flag->rules;
    while (rule->values)
        rule++;
    return rule->effect == PS_LLAMA_SETS && !rule->text ? ps_setting_find(rule->setting) : NULL;
}

/* Says what to type instead. `named` is the setting that has this flag elsewhere, or NULL. */
static ps_status refuse_flag(const ps_command *command, const char *label, const ps_setting *named,
                             ps_error *error)
{
    const ps_llama_flag *llama = ps_llama_flag_find(label);
    if (!named && llama)
        named = llama_setting(llama);
    if (named && takes_flag(command, named))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown flag %s; did you mean --%s?", label,
                       named->name);
    if (named && named->commands && label[1] == named->short_flag && !label[2])
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s doesn't take %s (--%s), which is for: %s",
                       command->name, label, named->name, named->commands);
    if (named && named->commands)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s doesn't take %s, which is for: %s",
                       command->name, label, named->commands);
    if (named)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown flag %s; did you mean the variable %s?",
                       label, named->variable);
    const char *advice = ps_advice_flag(label);
    if (advice)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown flag %s; %s", label, advice);
    const ps_setting_words nearest = nearest_flag(command, label + strspn(label, "-"));
    if (*nearest.text)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown flag %s; did you mean %s?", label,
                       nearest.text);
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown flag %s; see 'penstock %s --help'", label,
                   command->name);
}

static ps_status find_flag(const ps_command *command, const char *label, const ps_setting **found,
                           ps_error *error)
{
    const ps_setting *named = strspn(label, "-") == 2 ? ps_setting_find(label + 2) : NULL;
    for (const ps_setting *row = ps_setting_table; row->name; row++) {
        const bool is_short = row->short_flag && label[1] == row->short_flag && !label[2];
        if ((row == named || is_short) && takes_flag(command, row)) {
            *found = row;
            return PS_OK;
        }
        if (is_short && !named)
            named = row;
    }
    return refuse_flag(command, label, named, error);
}

/* Unless it is attached, the value is the next argument, and the cursor moves on to it. */
static ps_status take_value(typed_flag *flag, char ***cursor, const char *placeholder,
                            bool is_any_text, ps_error *error)
{
    if (flag->value)
        return PS_OK;
    flag->value = *++*cursor;
    /* `-m --json` has lost its value. A prompt, though, may be any text. */
    if (!flag->value || (!strncmp(flag->value, "--", 2) && !is_any_text))
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "%s needs a value (%s)", flag->label, placeholder);
    return PS_OK;
}

static ps_status read_llama_flag(const ps_llama_flag *row, typed_flag flag, char ***cursor,
                                 ps_settings *settings, ps_error *error)
{
    const char *next = (*cursor)[1];
    const char *placeholder = row->shared_with ? ps_setting_find(row->shared_with)->placeholder
                                               : "see 'penstock serve --help'";
    if (row->form == PS_LLAMA_VALUE ||
        (row->form == PS_LLAMA_SWITCH_OR_AUTO && next && *next != '-'))
        PS_TRY(take_value(&flag, cursor, placeholder, false, error));
    return ps_llama_flag_read(row, flag.label, flag.value, settings, error);
}

/* Both values may look like flags. */
static ps_status read_pair(const ps_setting *setting, typed_flag flag, char ***cursor,
                           ps_settings *settings, ps_error *error)
{
    for (int i = 0; i < 2; i++, flag.value = NULL) {
        PS_TRY(take_value(&flag, cursor, setting->placeholder, true, error));
        PS_TRY(ps_setting_read(setting, flag.label, flag.value, settings, error));
    }
    return PS_OK;
}

/* Reads the flag at **cursor, and moves the cursor on to its value when that is separate. */
static ps_status read_flag(const ps_command *command, char ***cursor, ps_settings *settings,
                           ps_error *error)
{
    typed_flag flag = split_flag(**cursor);
    const ps_llama_flag *row = ps_llama_flag_find(flag.label);
    if (row && takes_llama_flag(command, row))
        return read_llama_flag(row, flag, cursor, settings, error);
    const ps_setting *setting;
    PS_TRY(find_flag(command, flag.label, &setting, error));
    if (setting->type == PS_SETTING_TEXT_PAIR)
        return read_pair(setting, flag, cursor, settings, error);
    if (!flag.value && setting->type == PS_SETTING_BOOLEAN)
        flag.value = "on";
    const bool is_any_text = setting->type == PS_SETTING_ANY_TEXT ||
                             (setting->placeholder && !strcmp(setting->placeholder, "TEXT"));
    PS_TRY(take_value(&flag, cursor, setting->placeholder, is_any_text, error));
    return ps_setting_read(setting, flag.label, flag.value, settings, error);
}

/* Where the usage has -m, only first: a later word is more likely part of an unquoted prompt. */
static bool takes_positional_model(const ps_command *command, bool is_first)
{
    return !strncmp(command->usage + (*command->usage == '['), "MODEL", strlen("MODEL")) ||
           (is_first && strstr(command->usage, "-m MODEL"));
}

static bool is_required_word(const ps_command *command, const char *argument)
{
    const size_t size = strcspn(command->usage, " ");
    return strlen(argument) == size && !strncmp(command->usage, argument, size);
}

bool ps_flags_is_help(const char *argument)
{
    return !strcmp(argument, "--help") || !strcmp(argument, "-h");
}

/* A variable that a flag overrides isn't read at all, since its value might be refused. */
static ps_status read_llama_variables(char **arguments, ps_settings *settings, ps_error *error)
{
    for (const ps_llama_flag *row = ps_llama_table; row->flags; row++) {
        bool is_overridden = false;
        for (char **cursor = arguments; *cursor && !is_overridden; cursor++)
            is_overridden =
                **cursor == '-' && (*cursor)[1] &&
                (ps_flags_is_help(*cursor) || ps_llama_flag_find(split_flag(*cursor).label) == row);
        if (!is_overridden)
            PS_TRY(ps_llama_flag_read_variable(row, settings, error));
    }
    return PS_OK;
}

static ps_status read_arguments(const ps_command *command, char **arguments, ps_settings *settings,
                                bool *wants_help, ps_error *error)
{
    const char *model = NULL;
    bool flags_ended = false, lacks_word = islower((unsigned char)*command->usage);
    const bool takes_operands = strchr(command->name, ' ') != NULL;
    *wants_help = false;
    settings->operands = (const char *const *)arguments; /* they move up over what has been read */
    for (char **cursor = arguments; *cursor; cursor++) {
        const char *argument = *cursor;
        const bool is_operand = flags_ended || argument[0] != '-' || !argument[1];
        if (lacks_word && is_required_word(command, argument)) {
            lacks_word = false;
        } else if (is_operand && takes_operands) {
            arguments[settings->n_operands++] = *cursor;
        } else if (is_operand) {
            if (model || !takes_positional_model(command, cursor == arguments))
                return PS_FAIL(error, PS_ERROR_ARGUMENT,
                               "unexpected argument \"%.200s\"; usage: penstock %s %s", argument,
                               command->name, command->usage);
            model = argument;
        } else if (!strcmp(argument, "--")) {
            flags_ended = true;
        } else if (ps_flags_is_help(argument)) {
            *wants_help = true;
            return PS_OK;
        } else {
            PS_TRY(read_flag(command, &cursor, settings, error));
        }
    }
    if (lacks_word)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "say what to %s; usage: penstock %s %s",
                       command->name, command->name, command->usage);
    if (model && settings->model)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "two models given: %s and %s", model,
                       settings->model);
    return model ? ps_settings_set(settings, "model", model, error) : PS_OK;
}

/* Where the command's defaults differ from the library's. */
static ps_status set_defaults(const ps_command *command, ps_settings *settings, ps_error *error)
{
    for (const ps_setting *row = ps_setting_table; row->name; row++)
        if (row->flag_default && takes_flag(command, row))
            PS_TRY(ps_setting_read_default(row, row->flag_default, settings, error));
    return PS_OK;
}

ps_status ps_flags_read(const ps_command *command, char **arguments, ps_settings *settings,
                        bool *wants_help, ps_error *error)
{
    PS_TRY(set_defaults(command, settings, error));
    if (command->is_server)
        PS_TRY(read_llama_variables(arguments, settings, error));
    PS_TRY(ps_settings_read_environment(settings, error));

    /* Arguments would add to these two, or clash with them, where they are to replace them. */
    const ps_settings variables = *settings;
    settings->model = NULL;
    settings->api_keys = NULL;
    PS_TRY(read_arguments(command, arguments, settings, wants_help, error));
    if (!settings->model && !settings->config)
        settings->model = variables.model;
    if (!settings->api_keys)
        settings->api_keys = variables.api_keys;
    return PS_OK;
}

static ps_status read_assignment(const ps_command *command, const char *word, ps_settings *settings,
                                 ps_error *error)
{
    char name[64];
    const char *value = strchr(word, '=');
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    const ps_setting *setting = ps_setting_find(name);
    if (!setting)
        setting = ps_setting_find_variable(name);
    const ps_setting *nearest = value && !setting ? ps_setting_nearest(name) : NULL;
    if (nearest)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown setting %s; did you mean %s?", name,
                       nearest->name);
    if (!value || !setting || (setting->commands && !ps_setting_is_flag_of(setting, command->name)))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "\"%.200s\" is no flag of %s, nor NAME=VALUE for one of its settings", word,
                       command->name);
    return ps_setting_read(setting, name, value + 1, settings, error);
}

ps_status ps_flags_read_text(const ps_command *command, const char *text, ps_settings *settings,
                             ps_error *error)
{
    wordexp_t words = {0};
    if (wordexp(text, &words, WRDE_NOCMD) != 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "\"%.200s\" has an open quote, or one of |&;<>(){}` outside quotes", text);
    ps_status status = PS_OK;
    for (char **cursor = words.we_wordv; words.we_wordc && status == PS_OK && *cursor;
         cursor += status == PS_OK)
        status = **cursor == '-' && (*cursor)[1]
                     ? read_flag(command, &cursor, settings, error)
                     : read_assignment(command, *cursor, settings, error);
    wordfree(&words);
    return status;
}

static void print_llama_flags(const ps_command *command)
{
    const char *heading = command->is_server ? "\nllama-server's flags and variables:\n"
                                             : "\nllama.cpp's spellings:\n";
    for (const ps_llama_flag *row = ps_llama_table; row->flags; row++) {
        if (!takes_llama_flag(command, row))
            continue;
        const char *variable = command->is_server ? row->variable : NULL;
        ps_buffer effect = {0};
        ps_llama_flag_describe(row, &effect);
        printf("%s    %s%s%s\n        %s\n", heading, row->flags, variable ? "; " : "",
               variable ? variable : "", effect.failed ? "" : effect.data);
        ps_buffer_free(&effect);
        heading = "";
    }
}

const char *ps_flags_default_words(const ps_setting *setting)
{
    if (setting->flag_default)
        return setting->flag_default;
    return setting->default_value ? setting->default_value : setting->default_words;
}

static void print_flag(const ps_setting *setting)
{
    enum { HELP_COLUMN = 28 };
    int width = setting->short_flag ? printf("  -%c, ", setting->short_flag) : printf("      ");
    width += printf("--%s %s", setting->name, setting->placeholder ? setting->placeholder : "");
    printf("%*s%s\n", PS_MAX(HELP_COLUMN - width, 1), "", setting->help);

    ps_buffer details = {0};
    const char *usual = ps_flags_default_words(setting);
    if (setting->choices)
        ps_buffer_printf(&details, "; one of %s", setting->choices);
    if (usual)
        ps_buffer_printf(&details, "; default: %s", usual);
    if (setting->alias)
        ps_buffer_printf(&details, "; also --%s", setting->alias);
    if (setting->variable)
        ps_buffer_printf(&details, "; %s", setting->variable);
    if (details.size)
        printf("%*s(%s)\n", HELP_COLUMN, "", details.data + strlen("; "));
    ps_buffer_free(&details);
}

void ps_flags_print_help(const ps_command *command)
{
    printf("Usage: penstock %s %s\n\n%s.\n\nFlags:\n", command->name, command->usage,
           command->summary);
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++)
        if (ps_setting_is_flag_of(setting, command->name))
            print_flag(setting);
    printf("  -h, --help                Show this text\n");
    if (!command->shows_settings)
        print_llama_flags(command);
}
