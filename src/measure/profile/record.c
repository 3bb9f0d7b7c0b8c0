/* The profiler's runs: the benchmark's decode test, and then the same with a trace. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/setting.h"
#include "engine/engine.h"
#include "measure/profile/profile.h"
#include "measure/trial.h"
#include "text/tokenizer/unicode.h"

typedef struct {
    const ps_settings *settings;
    ps_profile *profile;
    ps_engine *engine;
    ps_bench_test test;
} recorder;

static void describe_plain_run(const ps_settings *settings, const ps_bench_report *report,
                               ps_plain_run *plain)
{
    const ps_bench_result *result = &report->results[0];
    *plain = (ps_plain_run){.batch = result->test.batch,
                            .depth = result->test.depth,
                            .n_steps = result->test.n_tokens,
                            .n_trailing_steps = result->n_trailing_steps,
                            .token_seconds = 1 / result->median,
                            .spread = (result->fastest - result->slowest) / result->median,
                            .bandwidth = report->bandwidth,
                            .idle = result->idle};
    char model[sizeof plain->model];
    if (settings->model)
        snprintf(model, sizeof model, "%s", settings->model);
    else
        snprintf(model, sizeof model, "%.200s at %d bits", settings->config, (int)settings->bits);
    ps_utf8_copy_line(plain->model, sizeof plain->model, model);
    memcpy(plain->device, report->device, sizeof plain->device);
    snprintf(plain->unfused, sizeof plain->unfused, "%.63s",
             ps_setting_set_words(ps_setting_find("unfused"), settings->unfused).text);
}

/* A tracer is slow the first time that it sees a kernel or a graph. */
static ps_status run_trials(const recorder *run, ps_trial *trial, ps_error *error)
{
    ps_bench_test rehearsal = run->test;
    rehearsal.n_tokens = 1;
    rehearsal.depth = 0;
    PS_TRY(ps_trial_run(run->engine, &rehearsal, 0, trial, error));
    return ps_trial_run(run->engine, &run->test, run->settings->bench_repeats, trial, error);
}

static ps_status trace_decode(void *user, ps_error *error)
{
    const recorder *run = user;
    ps_profile *profile = run->profile;
    ps_backend *backend = run->engine->backend;
    profile->trace.count = 0;
    PS_TRY(backend->ops->set_trace(backend, &profile->trace, error));
    ps_trial trial;
    ps_error ignored;
    const ps_status status = run_trials(run, &trial, error);
    backend->ops->set_trace(backend, NULL, &ignored);
    PS_TRY(status);
    if (profile->trace.is_incomplete)
        return PS_FAIL(error, PS_ERROR_MEMORY, "the trace lost dispatches; try a smaller -n");
    profile->window.start_ns = llround(trial.start_seconds * 1e9);
    profile->window.end_ns = profile->window.start_ns + llround(trial.seconds * 1e9);
    return PS_OK;
}

static ps_status find_roles(const recorder *run, ps_error *error)
{
    ps_backend *backend = run->engine->backend;
    ps_actions dispatches = {0};
    ps_status status = backend->ops->list_dispatches(backend, run->test.batch, &dispatches, error);
    if (status == PS_OK)
        status = ps_profile_set_roles(run->engine->device_plan, &dispatches, &run->profile->plain,
                                      error);
    free(dispatches.actions);
    return status;
}

static ps_status after_plain_runs(void *user, ps_engine *engine, const ps_bench_report *report,
                                  ps_error *error)
{
    recorder *run = user;
    ps_profile *profile = run->profile;
    run->engine = engine;
    run->test = report->results[0].test;
    describe_plain_run(run->settings, report, &profile->plain);
    PS_TRY(find_roles(run, error));
    if (run->settings->no_trace)
        return PS_OK;

    ps_log(run->settings, "tracing");
    profile->tracer = engine->backend->pci_vendor ? "CUPTI" : "op timers";
    const ps_guard guard = ps_guard_for(run->settings, engine->backend);
    PS_TRY(ps_guard_run(&guard, trace_decode, run, &profile->trace_idle, error));
    ps_window of_steps;
    PS_TRY(ps_profile_match_trace(&profile->plain, &profile->trace, &of_steps, error));
    return ps_account_for(&profile->trace, profile->window, &profile->account, error);
}

ps_status ps_profile_record(const ps_settings *settings, ps_profile *profile, ps_error *error)
{
    enum { MOST_STEPS = 4096 }; /* of 1,000 dispatches each, they fill a trace */
    if (settings->bench_decode_tokens < 1 || settings->bench_decode_tokens > MOST_STEPS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "a profile needs -n from 1 to %d", MOST_STEPS);
    if (settings->bench_batch.count != 1)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "a profile takes one batch size, not a list");
    if (settings->device == PS_DEVICE_REF)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the device ref has no timers; profile cpu");
    ps_settings decode_only = *settings;
    decode_only.bench_prompt_tokens = 0;
    decode_only.speculate = PS_SPECULATE_OFF; /* the account is of steps that all look alike */
    recorder run = {.settings = settings, .profile = profile};
    ps_bench_report report;
    return ps_bench_run(&decode_only, after_plain_runs, &run, &report, error);
}

void ps_profile_release(ps_profile *profile)
{
    free(profile->plain.dispatch_roles);
    free(profile->trace.dispatches);
    free(profile->account.charges);
}
