/* The man page and the shells' completions, from the tables of commands and settings. The build
 * has the program print them, so they can't differ from it. */
#ifndef PS_CLI_MANUAL_H
#define PS_CLI_MANUAL_H

#include "cli/flags.h"

#define PS_MANUAL_ARGUMENT "--print-manual"

/* `format` is man, bash, zsh or fish. `commands` ends with a row that has no name. */
ps_status ps_manual_print(const ps_command *commands, const char *format, ps_error *error);

void ps_completions_print_bash(const ps_command *commands);
void ps_completions_print_zsh(const ps_command *commands);
void ps_completions_print_fish(const ps_command *commands);

#endif
