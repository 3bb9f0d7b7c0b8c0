/* Picks the command, reads its settings, and turns its result into an exit status. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/setting.h"
#include "cli/advice.h"
#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/launch.h"
#include "cli/manual.h"
#include "cli/progress.h"
#include "cli/ranks.h"

enum { EXIT_USAGE = 2 };

static const ps_command commands[] = {
    {"run", ps_cli_run, "[MODEL] [FLAGS]", .summary = "Chat in the terminal",
     .default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"},
    {"generate", ps_cli_generate, "-m MODEL [-p TEXT | -f FILE] [FLAGS]",
     .summary = "Answer or continue one prompt"},
    {"embed", ps_cli_embed, "[MODEL] [(-p TEXT)... | -f FILE] [--json] [FLAGS]",
     .summary = "Turn texts into vectors"},
    {"rerank", ps_cli_rerank, "[MODEL] -q QUERY [(-d TEXT)... | -f FILE] [--json] [FLAGS]",
     .summary = "Order documents by how well they answer a query"},
    {"serve", ps_cli_serve, "[MODEL] [--host HOST] [--port PORT] [FLAGS]",
     .summary = "Serve OpenAI, Anthropic and llama-server clients", .is_server = true},
    {"inspect", ps_cli_inspect, "(-m MODEL | --config FILE) [-c N] [--parallel N] [--json] [FLAGS]",
     .summary = "Estimate a model's memory and speed, without loading it", .starts_no_rank = true},
    {"bench", ps_cli_bench, "(-m MODEL | --config FILE) [FLAGS]",
     .summary = "Measure speed and memory"},
    {"profile", ps_cli_profile, "(-m MODEL | --config FILE) [-o DIR] [FLAGS]",
     .summary = "Show where a token's time goes, and what each part could gain"},
    {"profile report", ps_cli_profile_report, "DIR... [--json]",
     .summary = "Compare stored profiles"},
    {"profile import", ps_cli_profile_import, "TRACE.csv DIR [-o DIR] [--json]",
     .summary = "Make a profile from a trace of rocprofv3 or Nsight Systems"},
    {"tune", ps_cli_tune, "sampler [--csv FILE] [--json] [FLAGS]",
     .summary = "Time the sampler's routes on this device, and store which to take"},
    {"selftest", ps_cli_selftest, "[--device DEVICE] [--json] [FLAGS]",
     .summary = "Check this machine's kernels against the reference"},
    {"quantize", ps_cli_quantize, "-m MODEL -o DIR [--bits B] [--group-size G]",
     .summary = "Write a smaller copy of a model, in MLX's format"},
    {"download", ps_cli_download, "MODEL",
     .summary = "Download a model from the hub, or update it"},
    {"list", ps_cli_list, "[--json]", .summary = "List the downloaded models"},
    {"rm", ps_cli_rm, "MODEL", .summary = "Delete a downloaded model"},
    {"settings", ps_cli_settings, "[--json] [ANY COMMAND'S FLAGS]",
     .summary = "List each setting's value, and where it comes from", .shows_settings = true},
    {0},
};

ps_status ps_cli_flush(ps_error *error)
{
    if (fflush(stdout) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "standard output: %s", strerror(errno));
    if (ferror(stdout))
        return PS_FAIL(error, PS_ERROR_FILE, "standard output: a write failed");
    return PS_OK;
}

static void print_notice(void *user, const char *line)
{
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static void print_overview(FILE *stream)
{
    fprintf(stream, "Penstock runs language models on CPUs and GPUs.\n\n"
                    "Usage: penstock COMMAND [FLAGS]\n\nCommands:\n");
    for (const ps_command *command = commands; command->name; command++)
        fprintf(stream, "  %-15s %s\n", command->name, command->summary);
    fprintf(stream, "\n'penstock COMMAND --help' lists a command's flags, and "
                    "'penstock --version' gives the version.\n");
}

static ps_status find_command(const char *name, const ps_command **found, ps_error *error)
{
    const char *meant = ps_advice_command(name);
    if (meant)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown command %s; did you mean %s?", name,
                       meant);
    /* A flag or a model. The nearest command to `penstock -m MODEL` is rm, which deletes it. */
    if (*name == '-' || strpbrk(name, "/."))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "a command must come before %.200s; see 'penstock --help'", name);
    const ps_command *nearest = NULL;
    int least = INT_MAX;
    for (const ps_command *command = commands; command->name; command++) {
        const int distance =
            strchr(command->name, ' ') ? INT_MAX : ps_name_distance(name, command->name);
        if (distance < least) {
            least = distance;
            nearest = command;
        }
    }
    if (!nearest)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown command %s; see 'penstock --help'", name);
    if (strcmp(name, nearest->name) != 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "unknown command %s; did you mean %s?", name,
                       nearest->name);
    *found = nearest;
    return PS_OK;
}

/* The command whose name is that of `parent` and then `word`, or NULL. */
static const ps_command *find_subcommand(const ps_command *parent, const char *word)
{
    const size_t size = strlen(parent->name);
    for (const ps_command *command = commands; word && command->name; command++)
        if (!strncmp(command->name, parent->name, size) && command->name[size] == ' ' &&
            !strcmp(command->name + size + 1, word))
            return command;
    return NULL;
}

/* Refuses a command that takes a model and has none, not even by default. */
static ps_status settle_model(const ps_command *command, ps_settings *settings, ps_error *error)
{
    if (settings->model || settings->config || settings->bench_sides.second ||
        !ps_setting_is_flag_of(ps_setting_find("model"), command->name))
        return PS_OK;
    if (command->default_model)
        return ps_settings_set(settings, "model", command->default_model, error);
    return PS_FAIL(error, PS_ERROR_ARGUMENT, "no model given; usage: penstock %s %s", command->name,
                   command->usage);
}

static ps_status run_command(const ps_command *command, ps_settings settings, ps_error *error)
{
    /* A command without the flag runs no user's model. */
    if (!ps_setting_is_flag_of(ps_setting_find("no-selftest"), command->name) &&
        !command->shows_settings)
        settings.no_selftest = true;
    ps_progress_bar bar = {0};
    if (isatty(STDERR_FILENO)) {
        settings.progress = ps_progress_bar_update;
        settings.progress_user = &bar;
    }
    return ps_cli_run_on_ranks(command, &settings, error);
}

/* `arguments` are those after the program's name: at least one, then NULL. */
static ps_status dispatch(char **arguments, ps_settings *settings, ps_error *error)
{
    if (!strcmp(arguments[0], "--version")) {
        printf("penstock %s\n", PS_VERSION);
        return PS_OK;
    }
    if (!strcmp(arguments[0], PS_MANUAL_ARGUMENT) && arguments[1])
        return ps_manual_print(commands, arguments[1], error);
    settings->vet_gpu = ps_cli_vet_gpu;
    if (!strcmp(arguments[0], PS_LAUNCH_ARGUMENT) && arguments[1])
        return ps_cli_serve_as_rank(arguments[1], settings, error);
    const bool is_help = ps_flags_is_help(arguments[0]) || !strcmp(arguments[0], "help");
    if (is_help && !arguments[1]) {
        print_overview(stdout);
        return PS_OK;
    }
    const ps_command *command;
    bool wants_help = is_help;
    PS_TRY(find_command(arguments[is_help], &command, error));
    const ps_command *subcommand = find_subcommand(command, arguments[is_help + 1]);
    command = subcommand ? subcommand : command;
    ps_settings_set_log(settings, print_notice, NULL);
    if (!is_help)
        PS_TRY(
            ps_flags_read(command, arguments + (subcommand ? 2 : 1), settings, &wants_help, error));
    if (wants_help) {
        ps_flags_print_help(command);
        return PS_OK;
    }
    PS_TRY(settle_model(command, settings, error));
    return run_command(command, *settings, error);
}

/* Makes every kind of failed write an error that can be reported, not a signal. */
static void prepare_process(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Otherwise the next file to be opened would take a closed stream's place, and its text. */
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", O_RDONLY);
}

int main(int argc, char **argv)
{
    prepare_process();
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    ps_error error;
    ps_settings *settings = ps_settings_create();
    ps_status status = settings ? dispatch(argv + 1, settings, &error) : PS_FAIL_MEMORY(&error);
    ps_settings_destroy(settings);
    if (status == PS_OK)
        status = ps_cli_flush(&error);
    if (status == PS_OK)
        return EXIT_SUCCESS;
    fprintf(stderr, "penstock: %s\n", error.message);
    return status == PS_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
}
