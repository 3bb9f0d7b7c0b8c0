/* llama-server's flags and variables, which `serve` takes beside its own. Other commands take a few
 * of the flags. */
#ifndef PS_BASE_SETTING_LLAMA_H
#define PS_BASE_SETTING_LLAMA_H

#include "base/setting.h"

typedef enum {
    PS_LLAMA_SETS,     /* `setting`, to `text` or else to the value given */
    PS_LLAMA_INVERTS,  /* sets `setting` to 1 over the value given */
    PS_LLAMA_ACCEPTED, /* it asks for what Penstock does anyway */
    PS_LLAMA_IGNORED,  /* with `text` as the notice */
    PS_LLAMA_REFUSED,  /* with `text` as the reason */
} ps_llama_effect;

typedef struct {
    ps_llama_effect effect;
    const char *values; /* shell patterns separated by "|"; NULL for any value */
    const char *setting, *text;
} ps_llama_rule;

typedef enum {
    PS_LLAMA_VALUE,
    PS_LLAMA_SWITCH,        /* has no value, and stands for "on", or "off" if it is a --no- */
    PS_LLAMA_SWITCH_OR_AUTO /* a switch that on, off or auto may follow */
} ps_llama_form;

typedef struct {
    const char *flags;    /* with their dashes, separated by ", " */
    const char *variable; /* or NULL */
    ps_llama_form form;
    ps_llama_rule rules[5];  /* the first that matches applies; the last matches all */
    const char *shared_with; /* a setting whose commands all take these flags, or NULL */
} ps_llama_flag;

/* Ends with a row that has no flags. */
extern const ps_llama_flag ps_llama_table[];

/* By a flag as it is typed, where "_" is as good as "-". NULL when there is none. */
const ps_llama_flag *ps_llama_flag_find(const char *label);
/* The spelling with the least ps_name_distance to `name`, which has no dashes, and that distance.
 */
int ps_llama_flag_distance(const ps_llama_flag *flag, const char *name, ps_setting_words *spelling);
/* `value` is NULL for a switch that stands alone. */
ps_status ps_llama_flag_read(const ps_llama_flag *flag, const char *label, const char *value,
                             ps_settings *settings, ps_error *error);
/* An invalid value gets a notice, as in any variable, but one that can't be honoured is refused. */
ps_status ps_llama_flag_read_variable(const ps_llama_flag *flag, ps_settings *settings,
                                      ps_error *error);
/* Appends what the flag does, for --help and the manual. */
void ps_llama_flag_describe(const ps_llama_flag *flag, ps_buffer *text);

#endif
