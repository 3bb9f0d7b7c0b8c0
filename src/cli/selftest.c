/* penstock selftest: runs the checks in a worker process, so that a kernel that hangs or faults
 * takes only that with it, and prints the report. */
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/json.h"
#include "cli/cli.h"
#include "cli/output.h"
#include "measure/selftest/selftest.h"

enum { REPORT_VERSION = 1 };

/* From the worker. */
typedef struct {
    ps_selftest_device device;
    ps_check check;
    bool is_last; /* it has nothing more to run */
} message;

/* ---- The worker ---- */

typedef struct {
    int pipe;
    unsigned orphan_seconds; /* after which it ends itself, should no one be there to end it */
} worker;

static void send_message(const worker *self, const message *sent)
{
    alarm(self->orphan_seconds);
    if (write(self->pipe, sent, sizeof *sent) != (ssize_t)sizeof *sent)
        _exit(1);
}

static void send_check(void *user, const ps_selftest_device *device, const ps_check *check)
{
    send_message(user, &(message){*device, *check, false});
}

/* It leaves without the runtime's exit handlers, which may wait for a broken GPU. */
static _Noreturn void work(const ps_settings *settings, int32_t first, int pipe)
{
    worker self = {pipe, (unsigned)ceil(settings->check_seconds.value) * 2};
    dup2(STDERR_FILENO, STDOUT_FILENO);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    ps_error error;
    if (ps_selftest_run(settings, first, send_check, &self, &error) == PS_OK)
        send_message(&self, &(message){.is_last = true});
    _exit(0);
}

/* ---- The report ---- */

typedef struct {
    const ps_settings *settings;
    json_object *root, *checks;
    int32_t n_failed, next; /* the index of the check to go on with */
    bool is_whole;          /* no check is left to run */
    bool must_stop;
} report;

static void add_fact(const report *made, const char *name, const char *text)
{
    ps_json_set_string(made->root, name, *text ? text : NULL);
    if (*text && !made->settings->json)
        printf("%-10s%s\n", name, text);
}

static void add_machine(const report *made)
{
    char text[512];
    add_fact(made, "penstock", PS_VERSION);
    ps_system_build_id(text);
    add_fact(made, "build", text);
#ifdef __clang__
    add_fact(made, "compiler", __VERSION__);
#else
    add_fact(made, "compiler", "GCC " __VERSION__);
#endif
    struct utsname system;
    uname(&system);
    snprintf(text, sizeof text, "%.99s %.99s %.99s", system.sysname, system.release,
             system.machine);
    add_fact(made, "system", text);
    ps_system_cpu_name(text, sizeof text);
    add_fact(made, "processor", text);
}

static void add_device(const report *made, const ps_selftest_device *device)
{
    add_fact(made, "device", device->description);
    add_fact(made, "driver", device->driver.text);
    add_fact(made, "notice", device->notice);
    if (!made->settings->json)
        printf("\n%-32s %-6s %11s %7s %7s\n", "check", "result", "worst error", "limit", "seconds");
}

static void print_check(const ps_check *check)
{
    const bool passed = check->state == PS_CHECK_PASSED;
    printf("%-32s %-6s ", check->name, passed ? "ok" : "FAILED");
    if (check->limit > 0 && (passed || check->worst_error > 0))
        printf("%11.2g %7.2g", check->worst_error, check->limit);
    else
        printf("%11s %7s", "-", "-");
    printf(" %7.2f\n", check->seconds);
    if (!passed)
        printf("    %s\n", check->error.message);
    fflush(stdout);
}

/* Each worker opens the device, and the report says so once. */
static void add_check(report *made, const message *ended)
{
    const ps_check *check = &ended->check;
    const bool passed = check->state == PS_CHECK_PASSED, opens = check->index == PS_CHECK_OPEN;
    if (opens && made->next == PS_CHECK_OPEN)
        add_device(made, &ended->device);
    else if (opens && passed)
        return;
    made->next = check->index + 1;
    made->n_failed += !passed;
    made->must_stop |= !passed && (opens || made->settings->quick_checks);

    json_object *entry = json_object_new_object();
    ps_json_set_string(entry, "name", check->name);
    json_object_object_add(entry, "passed", json_object_new_boolean(passed));
    const bool has_error = check->limit > 0 && (passed || check->worst_error > 0);
    ps_json_set_real(entry, "worst_error", has_error ? check->worst_error : NAN);
    ps_json_set_real(entry, "limit", check->limit > 0 ? check->limit : NAN);
    ps_json_set_real(entry, "seconds", check->seconds);
    ps_json_set_string(entry, "message", passed ? NULL : check->error.message);
    json_object_array_add(made->checks, entry);
    if (!made->settings->json)
        print_check(check);
}

/* ---- Watching a worker ---- */

typedef enum { HEARD, ENDED, SILENT } hearing;

static hearing hear(int pipe, double seconds, message *heard)
{
    message whole;
    for (size_t size = 0; size < sizeof whole;) {
        const int n_ready =
            poll(&(struct pollfd){pipe, POLLIN, 0}, 1, seconds > 0 ? (int)ceil(seconds * 1e3) : -1);
        if (n_ready == 0)
            return SILENT;
        const ssize_t n_read =
            n_ready < 0 ? -1 : read(pipe, (char *)&whole + size, sizeof whole - size);
        if (n_read == 0 || (n_read < 0 && errno != EINTR))
            return ENDED;
        size += PS_MAX(n_read, 0);
    }
    *heard = whole;
    return HEARD;
}

/* Returns its wait status. One that is stuck in a driver may never end, and is left behind. */
static int end_worker(pid_t process)
{
    int status = 0;
    kill(process, SIGKILL);
    for (int i = 0; i < 5000 && waitpid(process, &status, WNOHANG) == 0; i++)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return status;
}

static void watch_worker(report *made, pid_t process, int pipe)
{
    const double limit_seconds = made->settings->check_seconds.value;
    message last = {.check = {.name = "open"}};
    double since = ps_system_seconds();
    hearing result;
    while ((result = hear(pipe, limit_seconds, &last)) == HEARD && !last.is_last) {
        since = ps_system_seconds();
        if (last.check.state != PS_CHECK_RUNNING)
            add_check(made, &last);
        if (last.check.state == PS_CHECK_FAILED)
            break;
    }
    const int status = end_worker(process);
    made->is_whole = last.is_last;
    if (result == HEARD)
        return;
    ps_error *cause = &last.check.error;
    if (result == SILENT)
        ps_error_set(cause, PS_ERROR_DEVICE, "it hung: no result after %g s", limit_seconds);
    else if (WIFSIGNALED(status))
        ps_error_set(cause, PS_ERROR_DEVICE, "it crashed: %s", strsignal(WTERMSIG(status)));
    else
        ps_error_set(cause, PS_ERROR_DEVICE, "it crashed: exit status %d", WEXITSTATUS(status));
    last.check.state = PS_CHECK_FAILED;
    last.check.seconds = ps_system_seconds() - since;
    add_check(made, &last);
    made->must_stop |= result == SILENT; /* the card may need a reset */
}

/* This process never touches the GPU, whose runtime wouldn't survive the fork. */
static ps_status run_worker(report *made, ps_error *error)
{
    int ends[2];
    fflush(stdout);
    if (pipe(ends) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "cannot make a pipe: %s", strerror(errno));
    const pid_t process = fork();
    if (process == 0) {
        close(ends[0]);
        work(made->settings, made->next, ends[1]);
    }
    const int cause = errno;
    close(ends[1]);
    if (process > 0)
        watch_worker(made, process, ends[0]);
    close(ends[0]);
    return process > 0
               ? PS_OK
               : PS_FAIL(error, PS_ERROR_MEMORY, "cannot start a process: %s", strerror(cause));
}

ps_status ps_cli_selftest(const ps_settings *settings, ps_error *error)
{
    const double start = ps_system_seconds();
    report made = {settings, .root = json_object_new_object(), .checks = json_object_new_array()};
    ps_json_set_integer(made.root, "version", REPORT_VERSION);
    add_machine(&made);
    signal(SIGCHLD, SIG_DFL);
    ps_status status = PS_OK;
    while (status == PS_OK && !made.is_whole && !made.must_stop)
        status = run_worker(&made, error);

    const int32_t n_checks = (int32_t)ps_json_length(made.checks);
    const double seconds = ps_system_seconds() - start;
    if (status == PS_OK && made.n_failed > 0)
        status = PS_FAIL(error, PS_ERROR_DEVICE, "%d of %d checks failed", made.n_failed, n_checks);
    else if (status == PS_OK && settings->only_checks && n_checks == 1 &&
             strcmp(settings->only_checks, "open") != 0)
        status = PS_FAIL(error, PS_ERROR_ARGUMENT, "--only: no check's name starts with %s",
                         settings->only_checks);
    json_object_object_add(made.root, "checks", made.checks);
    json_object_object_add(made.root, "passed", json_object_new_boolean(status == PS_OK));
    json_object_object_add(made.root, "complete", json_object_new_boolean(made.is_whole));
    ps_json_set_real(made.root, "seconds", seconds);
    if (settings->json) {
        ps_output_print(made.root);
        return status;
    }
    printf("\n%d passed and %d failed in %.1f s%s\n", n_checks - made.n_failed, made.n_failed,
           seconds, made.is_whole ? "" : "; the rest were not run");
    json_object_put(made.root);
    fflush(stdout);
    return status;
}
