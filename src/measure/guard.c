#include "measure/guard.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/system.h"
#include "engine/ranks/ranks.h"
#include "measure/gpu_users.h"
#include "text/tokenizer/unicode.h"

/* The kernel gives idle times in steps of 10 ms, so a shorter watch would see only rounding. */
static const double LEAST_CPU_WATCH_SECONDS = 0.25;
/* What others may take of the processors while these do the work: about an idle desktop. */
static const double ALLOWED_SHARE = 0.05, LEAST_ALLOWED_CORES = 0.1;
static const double PAUSE_SECONDS = 0.5;
enum { POLL_NS = 100 * 1000 * 1000, SECOND_NS = 1000 * 1000 * 1000 };

static void pause_for(double seconds)
{
    if (seconds > 0)
        nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * SECOND_NS)}, NULL);
}

/* ---- The GPU ---- */

typedef struct {
    ps_gpu_users users;
    int32_t fewest, most; /* of the counts so far; the polling thread's while it runs */
    pthread_mutex_t lock;
    pthread_cond_t on_stop;
    bool stops;
} gpu_watch;

static void look(gpu_watch *watch)
{
    const int32_t count = ps_gpu_users_count(&watch->users);
    watch->fewest = PS_MIN(watch->fewest, count);
    watch->most = PS_MAX(watch->most, count);
}

static void *poll_gpu(void *user)
{
    gpu_watch *watch = user;
    pthread_mutex_lock(&watch->lock);
    while (!watch->stops) {
        struct timespec next;
        clock_gettime(CLOCK_REALTIME, &next);
        next.tv_sec += (next.tv_nsec + POLL_NS) / SECOND_NS;
        next.tv_nsec = (next.tv_nsec + POLL_NS) % SECOND_NS;
        pthread_cond_timedwait(&watch->on_stop, &watch->lock, &next);
        look(watch);
    }
    pthread_mutex_unlock(&watch->lock);
    return NULL;
}

static void judge_gpu(const gpu_watch *watch, bool is_nvidia, ps_verdict *verdict)
{
    if (watch->most > 1) {
        verdict->state = PS_IDLE_CONTENDED;
        snprintf(verdict->reason, sizeof verdict->reason, "%d other %s had the GPU open",
                 watch->most - 1, watch->most == 2 ? "process" : "processes");
    } else if (watch->fewest == 0) {
        verdict->state = PS_IDLE_UNKNOWN;
        snprintf(verdict->reason, sizeof verdict->reason, "%s doesn't list the GPU's processes",
                 is_nvidia ? "NVML" : "KFD");
    }
}

static ps_status watch_gpu(const ps_guard *guard, ps_attempt_fn *attempt, void *user,
                           ps_verdict *verdict, ps_error *error)
{
    gpu_watch watch = {.fewest = INT32_MAX,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .on_stop = PTHREAD_COND_INITIALIZER};
    const bool is_nvidia = guard->pci_vendor == PS_PCI_NVIDIA;
    if (is_nvidia)
        ps_gpu_users_open_nvml(guard->sources.nvml_library, guard->pci_address, &watch.users);
    else
        ps_gpu_users_open_kfd(guard->sources.kfd_folder, guard->pci_address, &watch.users);
    look(&watch);
    pthread_t thread;
    ps_status status;
    if (pthread_create(&thread, NULL, poll_gpu, &watch) == 0) {
        status = attempt(user, error);
        pthread_mutex_lock(&watch.lock);
        watch.stops = true;
        pthread_cond_signal(&watch.on_stop);
        pthread_mutex_unlock(&watch.lock);
        pthread_join(thread, NULL);
        look(&watch);
    } else {
        status = PS_FAIL(error, PS_ERROR_MEMORY, "cannot start the idle guard's thread");
    }
    ps_gpu_users_close(&watch.users);
    judge_gpu(&watch, is_nvidia, verdict);
    return status;
}

/* ---- The CPU ---- */

/* A GPU's host thread needs only one core to itself. */
static void judge_cpu(const ps_cpu_times *before, const ps_cpu_times *after, bool does_the_work,
                      ps_verdict *verdict)
{
    const double seconds = after->now_seconds - before->now_seconds;
    const double n_cores = after->n_processors;
    if (after->counted_seconds <= before->counted_seconds ||
        after->n_processors != before->n_processors || seconds < LEAST_CPU_WATCH_SECONDS) {
        if (does_the_work) {
            verdict->state = PS_IDLE_UNKNOWN;
            snprintf(verdict->reason, sizeof verdict->reason,
                     "the kernel doesn't give the processors' times");
        }
        return;
    }
    const double taken_cores = n_cores - (after->idle_seconds - before->idle_seconds +
                                          after->own_seconds - before->own_seconds) /
                                             seconds;
    const double allowed_cores = does_the_work
                                     ? PS_MAX(ALLOWED_SHARE * n_cores, LEAST_ALLOWED_CORES)
                                     : n_cores - 1 + LEAST_ALLOWED_CORES;
    if (taken_cores > allowed_cores) {
        verdict->state = PS_IDLE_CONTENDED;
        snprintf(verdict->reason, sizeof verdict->reason, "others took %.2f of %.0f processors",
                 taken_cores, n_cores);
    }
}

/* ---- Attempts ---- */

static ps_cpu_times read_times(const ps_guard *guard)
{
    const double of_ranks = guard->backend ? ps_ranks_neighbours_seconds(guard->backend) : 0;
    ps_cpu_times times = ps_system_cpu_times(guard->sources.cpu_times);
    times.own_seconds += of_ranks;
    return times;
}

static ps_status watch_attempt(const ps_guard *guard, ps_attempt_fn *attempt, void *user,
                               ps_verdict *verdict, ps_error *error)
{
    *verdict = (ps_verdict){0};
    const ps_cpu_times before = read_times(guard);
    if (guard->pci_vendor) {
        PS_TRY(watch_gpu(guard, attempt, user, verdict, error));
    } else {
        PS_TRY(attempt(user, error));
        while (ps_system_seconds() - before.now_seconds < LEAST_CPU_WATCH_SECONDS)
            pause_for(before.now_seconds + LEAST_CPU_WATCH_SECONDS - ps_system_seconds());
    }
    const ps_cpu_times after = read_times(guard);
    if (verdict->state != PS_IDLE_CONTENDED)
        judge_cpu(&before, &after, !guard->pci_vendor, verdict);
    verdict->n_attempts = 1;
    verdict->n_contended_attempts = verdict->state == PS_IDLE_CONTENDED;
    return PS_OK;
}

ps_guard ps_guard_for(const ps_settings *settings, ps_backend *backend)
{
    ps_guard guard = {
        settings, backend->pci_vendor,
        .sources = {ps_system_paths.cpu_times, "libnvidia-ml.so.1", ps_system_paths.kfd_folder},
        .backend = backend};
    memcpy(guard.pci_address, backend->pci_address, sizeof guard.pci_address);
    return guard;
}

ps_status ps_guard_run(const ps_guard *guard, ps_attempt_fn *attempt, void *user,
                       ps_verdict *verdict, ps_error *error)
{
    int64_t n_retries = verdict->state == PS_IDLE_CONTENDED ? 0 : guard->settings->idle_retries;
    ps_verdict last;
    for (;; n_retries--) {
        PS_TRY(watch_attempt(guard, attempt, user, &last, error));
        if (last.state != PS_IDLE_CONTENDED || n_retries == 0)
            break;
        ps_log(guard->settings, "contended: %s; trying again", last.reason);
        verdict->n_attempts++;
        verdict->n_contended_attempts++;
        pause_for(PAUSE_SECONDS);
    }
    ps_verdict_add(verdict, &last);
    return PS_OK;
}

/* ---- Verdicts ---- */

const char *ps_idleness_name(ps_idleness state)
{
    return state == PS_IDLE_CLEAN ? "clean" : state == PS_IDLE_UNKNOWN ? "unknown" : "contended";
}

void ps_verdict_keep_worse(ps_verdict *total, const ps_verdict *part)
{
    if (part->state > total->state) {
        total->state = part->state;
        memcpy(total->reason, part->reason, sizeof total->reason);
    }
}

void ps_verdict_add(ps_verdict *total, const ps_verdict *part)
{
    ps_verdict_keep_worse(total, part);
    total->n_attempts += part->n_attempts;
    total->n_contended_attempts += part->n_contended_attempts;
}

ps_sentence ps_verdict_sentence(const ps_verdict *verdict)
{
    ps_sentence sentence = {"Clean: nothing else disturbed the measurement."};
    if (verdict->state != PS_IDLE_CLEAN)
        snprintf(sentence.text, sizeof sentence.text, "%s: %s.",
                 verdict->state == PS_IDLE_UNKNOWN ? "Not known to be clean" : "CONTENDED",
                 verdict->reason);
    return sentence;
}

void ps_verdict_to_json(const ps_verdict *verdict, json_object *object)
{
    ps_json_set_string(object, "idle", ps_idleness_name(verdict->state));
    ps_json_set_string(object, "idle_reason", verdict->state ? verdict->reason : NULL);
    ps_json_set_integer(object, "attempts", verdict->n_attempts);
    ps_json_set_integer(object, "contended_attempts", verdict->n_contended_attempts);
}

ps_verdict ps_verdict_from_json(const json_object *object)
{
    enum { MOST_ATTEMPTS = 1 << 20 };
    const char *name = ps_json_get_string(object, "idle");
    const char *reason = ps_json_get_string(object, "idle_reason");
    const int32_t n_attempts = json_object_get_int(ps_json_get(object, "attempts"));
    const int32_t n_contended = json_object_get_int(ps_json_get(object, "contended_attempts"));
    ps_verdict verdict = {PS_IDLE_UNKNOWN,
                          .n_attempts = PS_MIN(PS_MAX(n_attempts, 0), MOST_ATTEMPTS),
                          .n_contended_attempts = PS_MIN(PS_MAX(n_contended, 0), MOST_ATTEMPTS)};
    for (ps_idleness state = PS_IDLE_CLEAN; name && state <= PS_IDLE_CONTENDED; state++)
        if (!strcmp(name, ps_idleness_name(state)))
            verdict.state = state;
    ps_utf8_copy_line(verdict.reason, sizeof verdict.reason,
                      reason ? reason : "no reason is given");
    return verdict;
}
