/* The commands. main() reads flags into the settings, and prints the error of one that fails. */
#ifndef PS_CLI_CLI_H
#define PS_CLI_CLI_H

#include "base/settings.h"

ps_status ps_cli_run(const ps_settings *settings, ps_error *error);
ps_status ps_cli_generate(const ps_settings *settings, ps_error *error);
ps_status ps_cli_embed(const ps_settings *settings, ps_error *error);
ps_status ps_cli_rerank(const ps_settings *settings, ps_error *error);
ps_status ps_cli_serve(const ps_settings *settings, ps_error *error);
ps_status ps_cli_inspect(const ps_settings *settings, ps_error *error);
ps_status ps_cli_bench(const ps_settings *settings, ps_error *error);
ps_status ps_cli_bench_ab(const ps_settings *settings, ps_error *error);
ps_status ps_cli_profile(const ps_settings *settings, ps_error *error);
ps_status ps_cli_profile_import(const ps_settings *settings, ps_error *error);
ps_status ps_cli_profile_report(const ps_settings *settings, ps_error *error);
ps_status ps_cli_tune(const ps_settings *settings, ps_error *error);
ps_status ps_cli_selftest(const ps_settings *settings, ps_error *error);
ps_status ps_cli_quantize(const ps_settings *settings, ps_error *error);
ps_status ps_cli_download(const ps_settings *settings, ps_error *error);
ps_status ps_cli_list(const ps_settings *settings, ps_error *error);
ps_status ps_cli_rm(const ps_settings *settings, ps_error *error);
ps_status ps_cli_settings(const ps_settings *settings, ps_error *error);

/* The settings' vet_gpu, which runs a GPU's first checks in another process. */
ps_status ps_cli_vet_gpu(const ps_settings *settings, const char *identity, ps_error *error);

/* Flushes standard output. Fails when this or any earlier write to it did, as on a closed pipe. */
ps_status ps_cli_flush(ps_error *error);

#endif
