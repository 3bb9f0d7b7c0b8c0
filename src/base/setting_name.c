/* Finding a row by its name, or by a slip of it. */
#include <ctype.h>
#include <limits.h>
#include <string.h>
#include <strings.h>

#include "base/setting.h"

int ps_name_index(const char *list, const char *word)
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

enum { MAX_NAME = 64 };

/* Copies the name in lower case, with "-" for "_", and returns its size. */
static int fold(const char *name, char folded[MAX_NAME + 1])
{
    int size = 0;
    for (; size < MAX_NAME && name[size]; size++)
        folded[size] = (char)(name[size] == '_' ? '-' : tolower((unsigned char)name[size]));
    folded[size] = '\0';
    return size;
}

int ps_name_distance(const char *as_typed, const char *real_name)
{
    char typed[MAX_NAME + 1], name[MAX_NAME + 1];
    const int typed_size = fold(as_typed, typed), name_size = fold(real_name, name);
    int row[MAX_NAME + 1] = {0}; /* edits from the first i of `typed` to the first j of `name` */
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
    const int edits = row[name_size], shorter = PS_MIN(typed_size, name_size);
    const int max_edits = PS_MAX(2, PS_MAX(typed_size, name_size) / 3);
    /* A real name that is a small part of another says little: max-model-len is not model. */
    const bool is_most = 2 * name_size >= typed_size && strstr(typed, name);
    const bool is_part = shorter >= 3 && (strstr(name, typed) || is_most);
    return is_part || (edits <= max_edits && edits < shorter) ? edits : INT_MAX;
}

int ps_setting_distance(const ps_setting *setting, const char *typed)
{
    const int distance = ps_name_distance(typed, setting->name);
    return setting->alias ? PS_MIN(distance, ps_name_distance(typed, setting->alias)) : distance;
}

const ps_setting *ps_setting_find(const char *name)
{
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++)
        if (ps_name_is_same(name, setting->name) || ps_name_is_same(name, setting->alias))
            return setting;
    return NULL;
}

const ps_setting *ps_setting_find_variable(const char *variable)
{
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++)
        if (setting->variable && !strcmp(setting->variable, variable))
            return setting;
    return NULL;
}

const ps_setting *ps_setting_nearest(const char *name)
{
    const ps_setting *nearest = NULL;
    int least = INT_MAX;
    for (const ps_setting *setting = ps_setting_table; setting->name; setting++) {
        const int distance = ps_setting_distance(setting, name);
        if (distance < least) {
            least = distance;
            nearest = setting;
        }
    }
    return nearest;
}

bool ps_setting_is_flag_of(const ps_setting *setting, const char *command)
{
    return ps_name_index(setting->commands, command) >= 0;
}
