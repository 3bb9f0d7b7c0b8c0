/* A command's flags: reading them, and listing them for --help. */
#ifndef PS_CLI_FLAGS_H
#define PS_CLI_FLAGS_H

#include "base/setting.h"

typedef struct {
    const char *name;
    ps_status (*run)(const ps_settings *settings, ps_error *error);
    /* What follows the name. A leading MODEL or [MODEL] is positional, and a leading word in lower
     * case must be typed as it stands. A command whose name has two words takes any operands. */
    const char *usage;
    const char *summary;
    const char *default_model;
    bool is_server;      /* it takes all of llama-server's flags and variables */
    bool shows_settings; /* it takes every command's flags, and gets the settings as they are */
    bool starts_no_rank; /* though it takes --tp */
} ps_command;

bool ps_flags_is_help(const char *argument);
/* Reads the environment, and then the arguments after the command's name, up to the NULL or to a
 * request for help. */
ps_status ps_flags_read(const ps_command *command, char **arguments, ps_settings *settings,
                        bool *wants_help, ps_error *error);
/* Reads further flags from one text, which is cut into words as by a shell. A word may also be
 * NAME=VALUE, with the name of a flag or of its variable. */
ps_status ps_flags_read_text(const ps_command *command, const char *text, ps_settings *settings,
                             ps_error *error);
void ps_flags_print_help(const ps_command *command);
/* What applies when the flag isn't given, or NULL. */
const char *ps_flags_default_words(const ps_setting *setting);

#endif
