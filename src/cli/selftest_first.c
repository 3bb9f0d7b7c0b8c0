/* A GPU's first start. Its checks run as `penstock selftest --quick`, so that a kernel that hangs
 * or faults leaves this process free to go on with the CPU. */
#include <fcntl.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "cli/cli.h"
#include "measure/selftest/selftest.h"

/* NULL if there is none. */
static json_object *read_report(char *const *arguments)
{
    int ends[2];
    if (pipe(ends) != 0)
        return NULL;
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    const pid_t process = fork();
    if (process == 0) {
        dup2(ends[1], STDOUT_FILENO);
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        execv(arguments[0], arguments);
        _exit(1);
    }
    close(ends[1]);
    FILE *stream = fdopen(ends[0], "r");
    ps_buffer text = {0};
    ps_error ignored;
    json_object *report = NULL;
    if (stream && ps_stream_read_text(stream, "report", &text, &ignored) == PS_OK && text.size > 0)
        (void)ps_json_parse(text.data, text.size, &report, &ignored);
    ps_buffer_free(&text);
    if (stream)
        fclose(stream);
    else
        close(ends[0]);
    if (process > 0)
        waitpid(process, NULL, 0);
    return report;
}

static ps_status run_in_another_process(const ps_settings *settings, const char *identity,
                                        ps_error *error)
{
    ps_path program;
    char *runtime = ps_backend_gpu_device() == PS_DEVICE_CUDA ? "--device=cuda" : "--device=hip";
    char *kernels =
        settings->kernels == PS_KERNELS_PORTABLE ? "--kernels=portable" : "--kernels=best";
    char *arguments[] = {program.text, "selftest", "--quick", "--json", runtime, kernels, NULL};
    json_object *report =
        ps_system_program_path(program.text, sizeof program.text) ? read_report(arguments) : NULL;
    const char *device = ps_json_get_string(report, "device");
    json_object *checks = ps_json_get(report, "checks");
    ps_status status = PS_OK;
    /* As when a card takes one process at a time, or this rank's is of another kind. */
    if (!device || strcmp(device, identity) != 0 || ps_json_length(checks) == 0) {
        status = ps_selftest_run_quick(settings, identity, error);
    } else if (!json_object_get_boolean(ps_json_get(report, "passed"))) {
        json_object *last = json_object_array_get_idx(checks, ps_json_length(checks) - 1);
        status = PS_FAIL(error, PS_ERROR_DEVICE, "%s: %s", ps_json_get_string(last, "name"),
                         ps_json_get_string(last, "message"));
    }
    json_object_put(report);
    return status;
}

ps_status ps_cli_vet_gpu(const ps_settings *settings, const char *identity, ps_error *error)
{
    return ps_selftest_vet(settings, identity, run_in_another_process, error);
}
