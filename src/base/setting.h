/* One row of the settings table, and reading its value from text. */
#ifndef PS_BASE_SETTING_H
#define PS_BASE_SETTING_H

#include "base/settings.h"

/* The comments give the type of the member of ps_settings. */
typedef enum {
    PS_SETTING_TEXT,             /* const char *, not empty */
    PS_SETTING_ANY_TEXT,         /* const char * */
    PS_SETTING_BOOLEAN,          /* bool */
    PS_SETTING_CHOICE,           /* int: the word's place in `choices` */
    PS_SETTING_CHOICE_SET,       /* unsigned: a bit for each word, by its place; or "none" */
    PS_SETTING_INTEGER,          /* int64_t: one of `choices`, or else within the range */
    PS_SETTING_SIZE,             /* int64_t: bytes, from 0 to INT64_MAX */
    PS_SETTING_INTEGER_LIST,     /* ps_integer_list */
    PS_SETTING_OPTIONAL_INTEGER, /* ps_optional_integer */
    PS_SETTING_OPTIONAL_REAL,    /* ps_optional_real */
    PS_SETTING_SEED,             /* ps_optional_integer: any uint64_t, or -1 for none */
    PS_SETTING_TEXT_LIST,        /* const ps_text_list *: each value adds to it */
    PS_SETTING_KEY_LIST,         /* likewise, but a backslash is no escape */
    PS_SETTING_TEXT_PAIR,        /* ps_text_pair: each value is the second, and moves that up */
    PS_SETTING_BIAS_LIST,        /* const ps_bias_list *: likewise; the range is the bias's */
} ps_setting_type;

/* `choices` and `commands` are words separated by ", ". */
typedef struct {
    const char *name; /* of the flag, without its dashes */
    ps_setting_type type;
    char short_flag;
    size_t offset;
    const char *alias;
    const char *variable, *older_variable;
    int64_t min, max; /* for a real, a `max` of INT64_MAX admits any that is finite */
    bool excludes_min, is_secret;
    const char *choices;
    const char *default_value; /* read like a flag's; without one the member is zero */
    const char *default_words; /* what applies when there is no default_value */
    const char *flag_default;  /* replaces default_value in the commands that take the flag */
    const char *commands;      /* those that take the flag */
    const char *placeholder;   /* the value's name in --help; a comma in it marks a list */
    const char *help;
} ps_setting;

/* Ends with a row that has no name. */
extern const ps_setting ps_setting_table[];

/* By name or alias, where "_" is as good as "-". NULL when there is none. */
const ps_setting *ps_setting_find(const char *name);
const ps_setting *ps_setting_find_variable(const char *variable);
/* ps_name_distance to the nearer of its name and its alias. */
int ps_setting_distance(const ps_setting *setting, const char *typed);
/* The row that `name` is most likely a misspelling of, or NULL. */
const ps_setting *ps_setting_nearest(const char *name);
bool ps_setting_is_flag_of(const ps_setting *setting, const char *command);

/* Stores the value as given by a flag, or leaves the settings as they were. An invalid one is
 * PS_ERROR_ARGUMENT, with a message that calls the setting `label`. White space around a value
 * counts only in a text. */
ps_status ps_setting_read(const ps_setting *setting, const char *label, const char *value,
                          ps_settings *settings, ps_error *error);
/* The same for a default, which must outlive the settings. */
ps_status ps_setting_read_default(const ps_setting *setting, const char *value,
                                  ps_settings *settings, ps_error *error);
/* The same for a variable, whose name must outlive the settings. An invalid value is only logged.
 */
ps_status ps_setting_read_variable(const ps_setting *setting, const char *variable,
                                   const char *value, ps_settings *settings, ps_error *error);
/* The one line for a variable that `invalid` describes, which also says what applies instead. */
void ps_setting_log_ignored(const ps_setting *setting, const ps_settings *settings,
                            const ps_error *invalid);

/* The readers of two types, for values that have no row. They take the whole text. */
bool ps_setting_read_boolean(const char *text, bool *value);
bool ps_setting_read_real(const char *text, double *value);
/* A copy in the settings' memory without the white space around it, or NULL without memory. */
const char *ps_setting_trim(const ps_settings *settings, const char *text);

typedef struct {
    char text[128];
} ps_setting_words;

/* The valid values, such as "a whole number from 0 to 1024". */
ps_setting_words ps_setting_expected(const ps_setting *setting);

/* A PS_SETTING_CHOICE_SET's value as it would be typed. */
ps_setting_words ps_setting_set_words(const ps_setting *setting, unsigned set);

/* The place of `word` in a list such as "cpu, cuda", in any case, or -1. */
int ps_name_index(const char *list, const char *word);
/* Where "_" is as good as "-". `name` may be NULL. */
bool ps_name_is_same(const char *typed, const char *name);
/* Edits between two names in any case, or INT_MAX when they are too different for a slip. */
int ps_name_distance(const char *as_typed, const char *real_name);

/* A variable's value without the white space around it, such as the CR of a file from Windows.
 * NULL when that is empty or not set, or for a NULL name. */
ps_status ps_settings_variable(const ps_settings *settings, const char *name, const char **value,
                               ps_error *error);

/* Every NAME=VALUE, then NULL: for a program that is to be started. */
char *const *ps_settings_environment(void);

#endif
