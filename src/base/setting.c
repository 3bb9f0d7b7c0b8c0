/* The strict reader of each type: the whole text, in base 10, within range. */
#include "base/setting.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/numbers.h"

#define DIGITS "0123456789"

/* Reads exactly `size` bytes. */
static bool read_integer(const ps_setting *setting, const char *text, size_t size, int64_t *member)
{
    const size_t sign = *text == '-' || *text == '+';
    if (size <= sign || sign + strspn(text + sign, DIGITS) != size)
        return false;
    errno = 0;
    const int64_t value = strtoll(text, NULL, 10);
    const bool allowed = setting->choices ? ps_name_index(setting->choices, text) >= 0
                                          : value >= setting->min && value <= setting->max;
    if (errno || !allowed)
        return false;
    *member = value;
    return true;
}

static bool read_optional_integer(const ps_setting *setting, const char *text,
                                  ps_optional_integer *member)
{
    const bool valid = read_integer(setting, text, strlen(text), &member->value);
    member->is_set |= valid;
    return valid;
}

static bool read_integer_list(const ps_setting *setting, const char *text, ps_integer_list *member)
{
    ps_integer_list list = {0};
    for (;;) {
        const size_t size = strcspn(text, ",");
        int64_t value;
        if (list.count == PS_SETTING_LIST_MAX || !read_integer(setting, text, size, &value))
            return false;
        list.values[list.count++] = (int32_t)value;
        if (!text[size])
            break;
        text += size + 1 + strspn(text + size + 1, " ");
    }
    *member = list;
    return true;
}

static bool read_seed(const char *text, ps_optional_integer *member)
{
    if (!strcmp(text, "-1")) {
        *member = (ps_optional_integer){0};
        return true;
    }
    text += *text == '+';
    errno = 0;
    const uint64_t value = strtoull(text, NULL, 10);
    if (errno || !*text || text[strspn(text, DIGITS)])
        return false;
    *member = (ps_optional_integer){.is_set = true, .value = (int64_t)value};
    return true;
}

/* 0 for a word that is no unit. */
static int64_t unit_bytes(const char *unit)
{
    static const char *const binary[] = {"K, Ki, KiB", "M, Mi, MiB", "G, Gi, GiB", "T, Ti, TiB"};
    static const char *const decimal[] = {"KB", "MB", "GB", "TB"};
    int64_t power_of_1000 = 1000;
    for (size_t i = 0; i < PS_COUNT(binary); i++, power_of_1000 *= 1000) {
        if (ps_name_index(binary[i], unit) >= 0)
            return INT64_C(1024) << (10 * i);
        if (!strcasecmp(decimal[i], unit))
            return power_of_1000;
    }
    return !*unit || !strcasecmp(unit, "B");
}

/* 4096, 512MiB or "1.5 G". A part of a byte is rounded up, since 0 has a meaning of its own. */
static bool read_size(const char *text, int64_t *member)
{
    enum { MAX_PLACES = 6 }; /* so that the fraction times a TiB fits */
    static const ps_setting whole_number = {.max = INT64_MAX};
    const size_t size = (*text == '+') + strspn(text + (*text == '+'), DIGITS);
    int64_t whole, fraction = 0, denominator = 1, bytes;
    if (!read_integer(&whole_number, text, size, &whole))
        return false;
    text += size;
    if (*text == '.') {
        const size_t n_places = strspn(++text, DIGITS);
        if (n_places > MAX_PLACES || !read_integer(&whole_number, text, n_places, &fraction))
            return false;
        for (size_t i = 0; i < n_places; i++)
            denominator *= 10;
        text += n_places;
    }
    const int64_t unit = unit_bytes(text + strspn(text, " "));
    if (!unit || (unit == 1 && denominator > 1) || __builtin_mul_overflow(whole, unit, &bytes) ||
        __builtin_add_overflow(bytes, PS_CEIL_DIV(fraction * unit, denominator), &bytes))
        return false;
    *member = bytes;
    return true;
}

bool ps_setting_read_real(const char *text, double *value)
{
    return ps_number_parse(text, value) && isfinite(*value);
}

static bool read_real(const ps_setting *setting, const char *text, ps_optional_real *member)
{
    double value;
    if (!ps_setting_read_real(text, &value) || value < (double)setting->min ||
        (setting->excludes_min && value == (double)setting->min) ||
        (setting->max != INT64_MAX && value > (double)setting->max))
        return false;
    *member = (ps_optional_real){.is_set = true, .value = value};
    return true;
}

bool ps_setting_read_boolean(const char *text, bool *value)
{
    const int index =
        ps_name_index("off, on, 0, 1, false, true, no, yes, n, y, disabled, enabled", text);
    if (index >= 0)
        *value = index % 2;
    return index >= 0;
}

static bool read_choice(const ps_setting *setting, const char *text, int *member)
{
    const int index = ps_name_index(setting->choices, text);
    if (index >= 0)
        *member = index;
    return index >= 0;
}

static bool read_choice_set(const ps_setting *setting, const char *text, unsigned *member)
{
    unsigned set = 0;
    for (bool more = strcasecmp(text, "none") != 0; more;) {
        char word[32];
        const size_t size = strcspn(text, ",");
        snprintf(word, sizeof word, "%.*s", (int)PS_MIN(size, sizeof word), text);
        const int index = ps_name_index(setting->choices, word);
        if (index < 0)
            return false;
        set |= 1u << index;
        more = text[size];
        text += size + more;
        text += strspn(text, " ");
    }
    *member = set;
    return true;
}

/* TOKEN+BIAS and TOKEN-BIAS as in llama.cpp, or TOKEN=BIAS. */
static bool read_bias(const ps_setting *setting, const char *text, ps_logit_bias *bias)
{
    static const ps_setting token_setting = {.max = INT32_MAX};
    const size_t size = strspn(text, DIGITS);
    int64_t token;
    if (!strspn(text + size, "+-=") || !read_integer(&token_setting, text, size, &token))
        return false;
    const char *amount = text + size + (text[size] == '=');
    ps_optional_real real = {.value = -INFINITY};
    if (ps_name_index("-inf, -infinity", amount) < 0 && !read_real(setting, amount, &real))
        return false;
    *bias = (ps_logit_bias){(int32_t)token, (float)real.value};
    return true;
}

static bool add_bias(ps_arena *arena, ps_logit_bias bias, const ps_bias_list **member)
{
    ps_bias_list *item = ps_arena_alloc(arena, 1, sizeof *item);
    if (!item)
        return false;
    *item = (ps_bias_list){bias, *member};
    *member = item;
    return true;
}

/* Reads \n, \r, \t and \\ as in C. Any other backslash stands for itself. */
static void unescape(char *text)
{
    static const char letters[] = "nrt\\", meanings[] = "\n\r\t\\";
    for (const char *from = text; *from; from++) {
        const char *letter = *from == '\\' && from[1] ? strchr(letters, from[1]) : NULL;
        *text++ = letter ? meanings[letter - letters] : *from;
        from += letter != NULL;
    }
    *text = '\0';
}

static bool add_text(ps_arena *arena, const char *text, bool has_escapes,
                     const ps_text_list **member)
{
    ps_text_list *item = ps_arena_alloc(arena, 1, sizeof *item);
    char *copy = ps_arena_copy(arena, text, strlen(text));
    if (!item || !copy)
        return false;
    if (has_escapes)
        unescape(copy);
    *item = (ps_text_list){copy, *member};
    *member = item;
    return true;
}

const char *ps_setting_trim(const ps_settings *settings, const char *text)
{
    static const char white_space[] = " \t\r\n";
    text += strspn(text, white_space);
    size_t size = strlen(text);
    while (size && strchr(white_space, text[size - 1]))
        size--;
    return ps_arena_copy(settings->text, text, size);
}

static bool is_text(ps_setting_type type)
{
    return type == PS_SETTING_TEXT || type == PS_SETTING_ANY_TEXT || type == PS_SETTING_TEXT_LIST ||
           type == PS_SETTING_KEY_LIST || type == PS_SETTING_TEXT_PAIR;
}

static ps_status read_member(const ps_setting *setting, const char *label, const char *value,
                             ps_settings *settings, ps_error *error)
{
    void *member = (char *)settings + setting->offset;
    bool valid = false;
    switch (setting->type) {
    case PS_SETTING_TEXT:
    case PS_SETTING_ANY_TEXT:
        valid = *value || setting->type == PS_SETTING_ANY_TEXT;
        if (valid) {
            const char *copy = ps_arena_copy(settings->text, value, strlen(value));
            if (!copy)
                return PS_FAIL_MEMORY(error);
            *(const char **)member = copy;
        }
        break;
    case PS_SETTING_BOOLEAN:
        valid = ps_setting_read_boolean(value, member);
        break;
    case PS_SETTING_CHOICE:
        valid = read_choice(setting, value, member);
        break;
    case PS_SETTING_CHOICE_SET:
        valid = read_choice_set(setting, value, member);
        break;
    case PS_SETTING_INTEGER:
        valid = read_integer(setting, value, strlen(value), member);
        break;
    case PS_SETTING_SIZE:
        valid = read_size(value, member);
        break;
    case PS_SETTING_INTEGER_LIST:
        valid = read_integer_list(setting, value, member);
        break;
    case PS_SETTING_OPTIONAL_INTEGER:
        valid = read_optional_integer(setting, value, member);
        break;
    case PS_SETTING_OPTIONAL_REAL:
        valid = read_real(setting, value, member);
        break;
    case PS_SETTING_SEED:
        valid = read_seed(value, member);
        break;
    case PS_SETTING_TEXT_LIST:
    case PS_SETTING_KEY_LIST:
        valid = *value;
        if (valid &&
            !add_text(settings->text, value, setting->type == PS_SETTING_TEXT_LIST, member))
            return PS_FAIL_MEMORY(error);
        break;
    case PS_SETTING_TEXT_PAIR: {
        ps_text_pair *pair = member;
        *pair = (ps_text_pair){pair->second, ps_arena_copy(settings->text, value, strlen(value))};
        return pair->second ? PS_OK : PS_FAIL_MEMORY(error);
    }
    case PS_SETTING_BIAS_LIST: {
        ps_logit_bias bias;
        valid = read_bias(setting, value, &bias);
        if (valid && !add_bias(settings->text, bias, member))
            return PS_FAIL_MEMORY(error);
        break;
    }
    }
    if (valid)
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "invalid %s=\"%.200s\" (expected %s)", label, value,
                   ps_setting_expected(setting).text);
}

/* ---- A list that is typed as JSON, as vLLM's flags and a request's fields have theirs ---- */

static bool takes_commas(const ps_setting *setting)
{
    return setting->placeholder && strchr(setting->placeholder, ',');
}

/* NULL unless it is a list with items, all of the setting's type. Any other text stays text. */
static ps_status parse_list(const ps_setting *setting, const char *text, json_object **list,
                            ps_error *error)
{
    *list = NULL;
    json_object *value;
    ps_error why;
    if (!takes_commas(setting) && setting->type != PS_SETTING_TEXT_LIST)
        return PS_OK;
    if (text[strspn(text, " ")] != '[')
        return PS_OK;
    if (ps_json_parse(text, strlen(text), &value, &why) != PS_OK)
        return why.code == PS_ERROR_MEMORY ? PS_FAIL_MEMORY(error) : PS_OK;
    const json_type type =
        setting->type == PS_SETTING_INTEGER_LIST ? json_type_int : json_type_string;
    bool is_list = ps_json_length(value) > 0;
    for (size_t i = 0; i < ps_json_length(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        is_list &= json_object_is_type(item, type) &&
                   (type == json_type_int || *json_object_get_string(item));
    }
    if (is_list)
        *list = value;
    else
        json_object_put(value);
    return PS_OK;
}

static ps_status read_joined(const ps_setting *setting, const char *label, json_object *list,
                             ps_settings *settings, ps_error *error)
{
    ps_buffer text = {0};
    for (size_t i = 0; i < ps_json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        ps_buffer_append_text(&text, i ? "," : "");
        if (json_object_is_type(item, json_type_int))
            ps_buffer_printf(&text, "%" PRId64, json_object_get_int64(item));
        else
            ps_buffer_append_text(&text, json_object_get_string(item));
    }
    const ps_status status = text.failed || !text.data
                                 ? PS_FAIL_MEMORY(error)
                                 : read_member(setting, label, text.data, settings, error);
    ps_buffer_free(&text);
    return status;
}

static ps_status add_texts(const ps_setting *setting, json_object *list, ps_settings *settings,
                           ps_error *error)
{
    const ps_text_list **member = (void *)((char *)settings + setting->offset), *all = *member;
    for (size_t i = 0; i < ps_json_length(list); i++)
        if (!add_text(settings->text, json_object_get_string(json_object_array_get_idx(list, i)),
                      /*has_escapes=*/false, &all))
            return PS_FAIL_MEMORY(error);
    *member = all;
    return PS_OK;
}

/* ---- Sources ---- */

static ps_status read_from(ps_setting_origin origin, const ps_setting *setting, const char *label,
                           const char *value, ps_settings *settings, ps_error *error)
{
    if (!is_text(setting->type))
        value = ps_setting_trim(settings, value);
    if (!value)
        return PS_FAIL_MEMORY(error);
    json_object *list;
    PS_TRY(parse_list(setting, value, &list, error));
    const ps_status status = !list ? read_member(setting, label, value, settings, error)
                             : takes_commas(setting)
                                 ? read_joined(setting, label, list, settings, error)
                                 : add_texts(setting, list, settings, error);
    json_object_put(list);
    PS_TRY(status);
    settings->origins[setting - ps_setting_table] = origin;
    return PS_OK;
}

ps_status ps_setting_read(const ps_setting *setting, const char *label, const char *value,
                          ps_settings *settings, ps_error *error)
{
    const ps_setting_origin origin = {.source = PS_SOURCE_FLAG};
    return read_from(origin, setting, label, value, settings, error);
}

ps_status ps_setting_read_default(const ps_setting *setting, const char *value,
                                  ps_settings *settings, ps_error *error)
{
    const ps_setting_origin origin = {PS_SOURCE_DEFAULT, value};
    return read_from(origin, setting, setting->name, value, settings, error);
}

ps_status ps_setting_read_variable(const ps_setting *setting, const char *variable,
                                   const char *value, ps_settings *settings, ps_error *error)
{
    const ps_setting_origin origin = {PS_SOURCE_VARIABLE, variable};
    const ps_status status = read_from(origin, setting, variable, value, settings, error);
    if (status != PS_ERROR_ARGUMENT)
        return status;
    ps_setting_log_ignored(setting, settings, error);
    return PS_OK;
}

void ps_setting_log_ignored(const ps_setting *setting, const ps_settings *settings,
                            const ps_error *invalid)
{
    const ps_setting_origin origin = settings->origins[setting - ps_setting_table];
    if (origin.source != PS_SOURCE_DEFAULT)
        ps_log(settings, "ignoring %s; using %s", invalid->message,
               origin.source == PS_SOURCE_VARIABLE ? origin.text : "the value set before");
    else if (origin.text)
        ps_log(settings, "ignoring %s; using the default %s", invalid->message, origin.text);
    else
        ps_log(settings, "ignoring %s; using the default (%s)", invalid->message,
               setting->default_words ? setting->default_words : "not set");
}

ps_setting_words ps_setting_expected(const ps_setting *setting)
{
    static const char *const kinds[] = {
        [PS_SETTING_TEXT] = "some text",
        [PS_SETTING_ANY_TEXT] = "any text",
        [PS_SETTING_BOOLEAN] = "on or off",
        [PS_SETTING_INTEGER] = "a whole number",
        [PS_SETTING_SIZE] = "a size from 0 to 2^63-1 bytes, such as 4096, 512MiB or 2G",
        [PS_SETTING_INTEGER_LIST] = "up to 16 whole numbers, with commas,",
        [PS_SETTING_OPTIONAL_INTEGER] = "a whole number",
        [PS_SETTING_OPTIONAL_REAL] = "a number",
        [PS_SETTING_SEED] = "a whole number from 0 to 2^64-1, or -1 for a random one",
        [PS_SETTING_TEXT_LIST] = "some text",
        [PS_SETTING_KEY_LIST] = "some text",
        [PS_SETTING_TEXT_PAIR] = "two texts, which may be empty",
        [PS_SETTING_BIAS_LIST] = "ID+BIAS, ID-BIAS or ID=BIAS, with a bias of -inf or",
    };
    _Static_assert(PS_SETTING_LIST_MAX == 16, "the words above state the limit");
    ps_setting_words words;
    const char *kind = kinds[setting->type];
    if (setting->type == PS_SETTING_CHOICE_SET)
        snprintf(words.text, sizeof words.text, "none, or any of %s, with commas",
                 setting->choices);
    else if (setting->choices)
        snprintf(words.text, sizeof words.text, "one of %s", setting->choices);
    else if (setting->min == INT64_MIN)
        snprintf(words.text, sizeof words.text, "%s of 64 bits", kind);
    else if (setting->type == PS_SETTING_OPTIONAL_REAL && setting->max == INT64_MAX)
        snprintf(words.text, sizeof words.text, "a finite number %s %" PRId64,
                 setting->excludes_min ? "above" : "of at least", setting->min);
    else if (setting->excludes_min)
        snprintf(words.text, sizeof words.text, "%s above %" PRId64 " and up to %" PRId64, kind,
                 setting->min, setting->max);
    else if (setting->min < setting->max)
        snprintf(words.text, sizeof words.text, "%s from %" PRId64 " to %" PRId64, kind,
                 setting->min, setting->max);
    else
        snprintf(words.text, sizeof words.text, "%s", kind);
    return words;
}

ps_setting_words ps_setting_set_words(const ps_setting *setting, unsigned set)
{
    ps_setting_words words = {"none"};
    size_t used = 0;
    for (const char *word = setting->choices; *word && used < sizeof words.text; set >>= 1) {
        const int size = (int)strcspn(word, ",");
        if (set & 1)
            used += snprintf(words.text + used, sizeof words.text - used, "%s%.*s", used ? "," : "",
                             size, word);
        word += size + strspn(word + size, ", ");
    }
    return words;
}
