/* Running a command on several ranks. Only rank 0 runs it, and the others follow its engine. */
#ifndef PS_CLI_RANKS_H
#define PS_CLI_RANKS_H

#include "cli/flags.h"

/* In place of the command's `run`. Without --tp it is only that. */
ps_status ps_cli_run_on_ranks(const ps_command *command, ps_settings *settings, ps_error *error);
/* The whole life of a process that --tp has started. */
ps_status ps_cli_serve_as_rank(const char *socket_path, ps_settings *settings, ps_error *error);

#endif
