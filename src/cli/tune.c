/* penstock tune sampler: measures the device, prints the result and stores it. */
#include <errno.h>
#include <libgen.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/output.h"
#include "cli/tune_report.h"

/* So that a mistyped path is refused before the measuring and not after it. */
static ps_status check_csv_path(const char *path, ps_error *error)
{
    if (ps_path_is_folder(path))
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(EISDIR));
    ps_path copy;
    snprintf(copy.text, sizeof copy.text, "%s", path);
    if (access(ps_path_exists(path) ? path : dirname(copy.text), W_OK) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", path, strerror(errno));
    return PS_OK;
}

static ps_status store(const ps_settings *settings, const ps_tune_report *report, ps_error *error)
{
    ps_path path;
    PS_TRY(ps_tuning_path(settings, report->device, &path, error));
    json_object *cells = ps_tune_report_cells(report);
    const ps_status status = ps_tuning_write(path.text, report->device, report->cap,
                                             ps_idleness_name(report->idle.state), cells, error);
    json_object_put(cells);
    if (status == PS_OK)
        ps_log(settings, "stored in %s", path.text);
    return status;
}

static ps_status write_csv(const char *path, const ps_tune_report *report, ps_error *error)
{
    ps_buffer text = {0};
    ps_tune_report_csv(report, &text);
    const ps_status status =
        text.failed ? PS_FAIL_MEMORY(error) : ps_file_replace(path, text.data, error);
    ps_buffer_free(&text);
    return status;
}

/* Each file is tried whatever became of the other. Ctrl-C leaves no draft of one behind. */
static ps_status write_files(const ps_settings *settings, const ps_tune_report *report,
                             ps_error *error)
{
    /* Ignored and not blocked, since a GPU's driver has threads of its own that would get them. */
    void (*const on_interrupt)(int) = signal(SIGINT, SIG_IGN);
    void (*const on_terminate)(int) = signal(SIGTERM, SIG_IGN);
    ps_status status = store(settings, report, error);
    ps_error csv_error;
    if (settings->csv && write_csv(settings->csv, report, &csv_error) != PS_OK) {
        if (status != PS_OK)
            ps_log(settings, "%s", error->message);
        *error = csv_error;
        status = csv_error.code;
    }
    signal(SIGINT, on_interrupt);
    signal(SIGTERM, on_terminate);
    return status;
}

static void print_json(const ps_tune_report *report)
{
    json_object *object = json_object_new_object();
    ps_json_set_integer(object, "cap", report->cap);
    ps_verdict_to_json(&report->idle, object);
    json_object_object_add(object, "cells", ps_tune_report_cells(report));
    ps_output_print(object);
}

ps_status ps_cli_tune(const ps_settings *settings, ps_error *error)
{
    if (settings->csv)
        PS_TRY(check_csv_path(settings->csv, error));
    ps_tune_report report;
    PS_TRY(ps_tune_run(settings, &report, error));
    const ps_status status = write_files(settings, &report, error);
    if (settings->json)
        print_json(&report);
    else
        ps_tune_report_print(&report);
    return status;
}
