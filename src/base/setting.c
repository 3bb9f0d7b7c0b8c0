/* Finding a row, and the strict reader of each type: the whole text, in base 10, within range. */
#include "base/setting.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

/* The place of `word` in a list such as "cpu, cuda", in any case, or -1. */
static int word_index(const char *list, const char *word)
{
    for (int index = 0; list && *list; index++) {
        const size_t size = strcspn(list, ",");
        if (size == strlen(word) && !strncasecmp(list, word, size))
            return index;
        list += size + strspn(list + size, ", ");
    }
    return -1;
}

bool ps_name_is_same(const char *typed, const char *name)
{
    if (!name)
        return false;
    for (; *name; typed++, name++)
        if (*typed != *name && !(*typed == '_' && *name == '-'))
            return false;
    return !*typed;
}

int ps_name_distance(const char *typed, const char *name)
{
    enum { MAX_SIZE = 64, MAX_EDITS = 2 };
    const int typed_size = (int)strnlen(typed, MAX_SIZE), name_size = (int)strnlen(name, MAX_SIZE);
    int row[MAX_SIZE + 1] = {0}; /* edits from the first i of `typed` to the first j of `name` */
    for (int j = 0; j <= name_size; j++)
        row[j] = j;
    for (int i = 1; i <= typed_size; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= name_size; j++) {
            const int replaced = diagonal + (typed[i - 1] != name[j - 1]);
            diagonal = row[j];
            row[j] = PS_MIN(replaced, PS_MIN(row[j], row[j - 1]) + 1);
        }
    }
    const int edits = row[name_size];
    const bool is_part = typed_size >= 3 && (strstr(name, typed) || strstr(typed, name));
    return is_part || (edits <= MAX_EDITS && edits < PS_MIN(typed_size, name_size)) ? edits
                                                                                    : INT_MAX;
}

const ps_setting *ps_setting_find(const char *name)
{
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++)
        if (ps_name_is_same(name, setting->name) || ps_name_is_same(name, setting->alias))
            return setting;
    return NULL;
}

const ps_setting *ps_setting_nearest(const char *name, const char *command)
{
    const ps_setting *nearest = NULL;
    int least = INT_MAX;
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        const int distance =
            PS_MIN(ps_name_distance(name, setting->name),
                   setting->alias ? ps_name_distance(name, setting->alias) : least);
        if (distance < least && (!command || ps_setting_is_flag_of(setting, command))) {
            least = distance;
            nearest = setting;
        }
    }
    return nearest;
}

bool ps_setting_is_flag_of(const ps_setting *setting, const char *command)
{
    return word_index(setting->commands, command) >= 0;
}

/* Reads exactly `size` bytes. */
static bool read_integer(const ps_setting *setting, const char *text, size_t size, int64_t *member)
{
    const size_t sign = *text == '-' || *text == '+';
    if (size == sign || sign + strspn(text + sign, DIGITS) != size)
        return false;
    errno = 0;
    const int64_t value = strtoll(text, NULL, 10);
    const bool allowed = setting->choices ? word_index(setting->choices, text) >= 0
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
    errno = 0;
    const uint64_t value = strtoull(text, NULL, 10);
    if (errno || !*text || text[strspn(text, DIGITS)])
        return false;
    *member = (ps_optional_integer){.is_set = true, .value = (int64_t)value};
    return true;
}

static bool read_real(const ps_setting *setting, const char *text, ps_optional_real *member)
{
    if (!*text || text[strspn(text, DIGITS "+-.eE")])
        return false;
    /* A program that embeds the library may have a locale whose decimal mark is a comma. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return false;
    char *end;
    const double value = strtod_l(text, &end, plain);
    freelocale(plain);
    if (*end || value < (double)setting->min || value > (double)setting->max)
        return false;
    *member = (ps_optional_real){.is_set = true, .value = value};
    return true;
}

static bool read_boolean(const char *text, bool *member)
{
    const int index = word_index("off, on, 0, 1, false, true, no, yes", text);
    if (index >= 0)
        *member = index % 2;
    return index >= 0;
}

static bool read_choice(const ps_setting *setting, const char *text, int *member)
{
    const int index = word_index(setting->choices, text);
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
        const int index = word_index(setting->choices, word);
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
    if (word_index("-inf, -infinity", amount) < 0 && !read_real(setting, amount, &real))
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

ps_status ps_setting_read(const ps_setting *setting, const char *label, const char *value,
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
        valid = read_boolean(value, member);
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

ps_setting_words ps_setting_expected(const ps_setting *setting)
{
    static const char *const kinds[] = {
        [PS_SETTING_TEXT] = "some text",
        [PS_SETTING_ANY_TEXT] = "any text",
        [PS_SETTING_BOOLEAN] = "on or off",
        [PS_SETTING_INTEGER] = "a whole number",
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
