#include "server/runner/metrics.h"

#include <math.h>

/* The buckets' upper bounds are vLLM's, so that its dashboards' quantiles mean the same. */
static const double first_token_bounds[] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08,    0.1,
                                            0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,     10,
                                            20,    40,    80,   160,  640,  2560, INFINITY};
static const double token_bounds[] = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                      0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80,  INFINITY};
static const double request_bounds[] = {0.3, 0.5, 0.8, 1,    1.5,  2,       2.5, 5,
                                        10,  15,  20,  30,   40,   50,      60,  120,
                                        240, 480, 960, 1920, 7680, INFINITY};
static const double count_bounds[] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                      2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, INFINITY};

enum {
    FIRST_TOKEN,
    BETWEEN_TOKENS,
    PER_TOKEN,
    END_TO_END,
    QUEUE,
    INFERENCE,
    PREFILL,
    DECODE,
    PROMPT_TOKENS,
    REPLY_TOKENS,
    LONGEST_REPLY,
};

static const struct {
    const char *name, *help;
    const double *bounds;
} histograms[PS_N_HISTOGRAMS] = {
    [FIRST_TOKEN] = {"vllm:time_to_first_token_seconds", "From arrival to the first token.",
                     first_token_bounds},
    [BETWEEN_TOKENS] = {"vllm:inter_token_latency_seconds", "From one token to the next.",
                        token_bounds},
    [PER_TOKEN] = {"vllm:request_time_per_output_token_seconds",
                   "A request's mean time between tokens.", token_bounds},
    [END_TO_END] = {"vllm:e2e_request_latency_seconds", "From arrival to the last token.",
                    request_bounds},
    [QUEUE] = {"vllm:request_queue_time_seconds", "From arrival to a slot.", request_bounds},
    [INFERENCE] = {"vllm:request_inference_time_seconds", "From a slot to the last token.",
                   request_bounds},
    [PREFILL] = {"vllm:request_prefill_time_seconds", "From a slot to the first token.",
                 request_bounds},
    [DECODE] = {"vllm:request_decode_time_seconds", "From the first token to the last.",
                request_bounds},
    [PROMPT_TOKENS] = {"vllm:request_prompt_tokens", "Tokens in a prompt.", count_bounds},
    [REPLY_TOKENS] = {"vllm:request_generation_tokens", "Tokens in a reply.", count_bounds},
    [LONGEST_REPLY] = {"vllm:request_max_num_generation_tokens",
                       "Tokens in the longest of an HTTP request's replies.", count_bounds},
};

enum { STOPPED, AT_LIMIT, ABORTED, FAILED };
static const char *const finish_reasons[PS_N_FINISH_REASONS] = {"stop", "length", "abort", "error"};

/* ---- Counting ---- */

static void observe(ps_metrics *metrics, int which, double value)
{
    int bucket = 0;
    while (value > histograms[which].bounds[bucket])
        bucket++;
    metrics->histograms[which].counts[bucket]++;
    metrics->histograms[which].sum += value;
}

static void count_end(ps_metrics *metrics, const ps_note *note, const ps_choice *choice)
{
    const double n_tokens = (double)choice->n_tokens;
    metrics->n_finished[choice->end == PS_END_LENGTH ? AT_LIMIT : STOPPED]++;
    observe(metrics, END_TO_END, note->time - note->job->arrival_time);
    observe(metrics, QUEUE, note->start_time - note->job->arrival_time);
    observe(metrics, INFERENCE, note->time - note->start_time);
    observe(metrics, PREFILL, choice->prompt_seconds);
    observe(metrics, DECODE, choice->reply_seconds);
    observe(metrics, PROMPT_TOKENS, choice->n_prompt);
    observe(metrics, REPLY_TOKENS, n_tokens);
    if (n_tokens > 1)
        observe(metrics, PER_TOKEN, choice->reply_seconds / (n_tokens - 1));
}

void ps_metrics_count_update(ps_metrics *metrics, const ps_note *note, const ps_update *update,
                             double earlier_seconds)
{
    const ps_job *job = note->job;
    const ps_choice *choice = &job->outcome.choices[note->choice];
    if (update->is_first) {
        metrics->n_prompt += choice->n_prompt;
        metrics->n_queried += job->task->request.use_prefix_cache ? choice->n_prompt : 0;
        metrics->n_cached += choice->n_cached;
        metrics->prompt_seconds += choice->prompt_seconds;
        if (update->has_token)
            observe(metrics, FIRST_TOKEN, note->time - job->arrival_time);
    } else {
        metrics->reply_seconds += choice->reply_seconds - earlier_seconds;
        observe(metrics, BETWEEN_TOKENS, choice->reply_seconds - earlier_seconds);
    }
    metrics->n_generated += update->has_token;
    metrics->most_tokens =
        PS_MAX(metrics->most_tokens, choice->n_prompt + (int64_t)choice->n_tokens);
    if (choice->end != PS_END_NONE)
        count_end(metrics, note, choice);
}

void ps_metrics_count_release(ps_metrics *metrics, const ps_job *job, bool has_failed)
{
    const ps_outcome *outcome = &job->outcome;
    metrics->n_finished[has_failed ? FAILED : ABORTED] += outcome->n_choices - job->n_ended;
    size_t longest = 0;
    for (int32_t i = 0; i < outcome->n_choices; i++)
        longest = PS_MAX(longest, outcome->choices[i].n_tokens);
    if (job->n_ended == outcome->n_choices)
        observe(metrics, LONGEST_REPLY, (double)longest);
}

/* ---- Writing ---- */

static void write_labels(ps_buffer *labels, const char *model_name)
{
    ps_buffer_append_text(labels, "engine=\"0\",model_name=\"");
    for (const char *at = model_name; *at; at++) {
        if (*at == '\\' || *at == '"' || *at == '\n')
            ps_buffer_append_text(labels, "\\");
        ps_buffer_append(labels, *at == '\n' ? "n" : at, 1);
    }
    ps_buffer_append_text(labels, "\"");
}

static void write_head(ps_buffer *text, const char *name, const char *type, const char *help)
{
    ps_buffer_printf(text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_histogram(ps_buffer *text, const char *labels, int which,
                            const ps_histogram *histogram)
{
    const char *name = histograms[which].name;
    const double *bounds = histograms[which].bounds;
    long long count = 0;
    int i = 0;
    write_head(text, name, "histogram", histograms[which].help);
    for (; isfinite(bounds[i]); i++) {
        count += histogram->counts[i];
        ps_buffer_printf(text, "%s_bucket{%s,le=\"%.9g%s\"} %lld\n", name, labels, bounds[i],
                         bounds[i] == floor(bounds[i]) ? ".0" : "", count);
    }
    count += histogram->counts[i];
    ps_buffer_printf(text, "%s_bucket{%s,le=\"+Inf\"} %lld\n", name, labels, count);
    ps_buffer_printf(text, "%s_count{%s} %lld\n", name, labels, count);
    ps_buffer_printf(text, "%s_sum{%s} %.15g\n", name, labels, histogram->sum);
}

typedef struct {
    const char *name, *type, *help;
    double value;
} scalar;

/* `labels` may be NULL. */
static void write_scalars(ps_buffer *text, const char *labels, const scalar *scalars, size_t count)
{
    for (const scalar *one = scalars; one < scalars + count; one++) {
        write_head(text, one->name, one->type, one->help);
        if (labels)
            ps_buffer_printf(text, "%s{%s} %.15g\n", one->name, labels, one->value);
        else
            ps_buffer_printf(text, "%s %.15g\n", one->name, one->value);
    }
}

static double ratio(double part, double whole)
{
    return whole > 0 ? part / whole : 0;
}

static int64_t count_waiting(const ps_metrics *metrics, const ps_census *census)
{
    return metrics->n_submitted - census->n_retired - census->n_running;
}

static void write_vllm(const ps_metrics *metrics, const ps_census *census, const char *labels,
                       ps_buffer *text)
{
    const scalar scalars[] = {
        {"vllm:num_requests_running", "gauge", "Requests that have a slot.", census->n_running},
        {"vllm:num_requests_waiting", "gauge", "Requests that wait for a slot.",
         count_waiting(metrics, census)},
        {"vllm:kv_cache_usage_perc", "gauge", "The share of the cache in use, from 0 to 1.",
         census->cache_usage},
        {"vllm:prompt_tokens_total", "counter", "Prompt tokens, cached ones included.",
         metrics->n_prompt},
        {"vllm:generation_tokens_total", "counter", "Generated tokens.", metrics->n_generated},
        {"vllm:num_preemptions_total", "counter", "Times that a request lost its pages.",
         census->n_preemptions},
        {"vllm:prefix_cache_queries_total", "counter", "Prompt tokens looked up in the cache.",
         metrics->n_queried},
        {"vllm:prefix_cache_hits_total", "counter", "Prompt tokens found in the cache.",
         metrics->n_cached},
    };
    write_scalars(text, labels, scalars, PS_COUNT(scalars));
    write_head(text, "vllm:request_success_total", "counter", "Requests that have ended.");
    for (int i = 0; i < PS_N_FINISH_REASONS; i++)
        ps_buffer_printf(text, "vllm:request_success_total{%s,finished_reason=\"%s\"} %lld\n",
                         labels, finish_reasons[i], (long long)metrics->n_finished[i]);
    for (int i = 0; i < PS_N_HISTOGRAMS; i++)
        write_histogram(text, labels, i, &metrics->histograms[i]);
}

static void write_llamacpp(const ps_metrics *metrics, const ps_census *census, ps_buffer *text)
{
    const int64_t n_computed = metrics->n_prompt - metrics->n_cached;
    const scalar scalars[] = {
        {"llamacpp:prompt_tokens_total", "counter", "Prompt tokens computed.", n_computed},
        {"llamacpp:prompt_seconds_total", "counter", "Time in prompts, summed over requests.",
         metrics->prompt_seconds},
        {"llamacpp:tokens_predicted_total", "counter", "Generated tokens.", metrics->n_generated},
        {"llamacpp:tokens_predicted_seconds_total", "counter",
         "Time in replies, summed over requests.", metrics->reply_seconds},
        {"llamacpp:n_decode_total", "counter", "Steps of the engine.", census->n_steps},
        {"llamacpp:n_tokens_max", "counter", "The most tokens that one request has held.",
         metrics->most_tokens},
        {"llamacpp:prompt_tokens_seconds", "gauge", "A prompt's mean tokens a second.",
         ratio(n_computed, metrics->prompt_seconds)},
        {"llamacpp:predicted_tokens_seconds", "gauge", "A reply's mean tokens a second.",
         ratio(metrics->n_generated, metrics->reply_seconds)},
        {"llamacpp:requests_processing", "gauge", "Requests that have a slot.", census->n_running},
        {"llamacpp:requests_deferred", "gauge", "Requests that wait for a slot.",
         count_waiting(metrics, census)},
        {"llamacpp:n_busy_slots_per_decode", "gauge", "The mean of busy slots in a step.",
         ratio(census->n_busy_slots, census->n_steps)},
    };
    write_scalars(text, NULL, scalars, PS_COUNT(scalars));
}

static void write_snapshots(const ps_census *census, const ps_limits *limits, ps_buffer *text)
{
    const scalar scalars[] = {
        {"penstock:state_snapshots", "gauge", "Snapshots of a hybrid's state in the cache.",
         census->snapshots.n_stored},
        {"penstock:state_snapshots_limit", "gauge", "Snapshots that there is room for.",
         limits->n_snapshots},
        {"penstock:state_snapshot_evictions_total", "counter", "Snapshots lost for want of room.",
         census->snapshots.n_evicted},
    };
    write_scalars(text, NULL, scalars, PS_COUNT(scalars));
}

static void write_by_position(ps_buffer *text, const char *name, const char *help,
                              const int64_t *counts, int32_t n_positions)
{
    write_head(text, name, "counter", help);
    for (int32_t i = 0; i < n_positions; i++)
        ps_buffer_printf(text, "%s{position=\"%d\"} %lld\n", name, i + 1, (long long)counts[i]);
}

static void write_drafts(const ps_draft_counts *drafts, int32_t max_drafts, ps_buffer *text)
{
    if (max_drafts == 0)
        return;
    write_by_position(text, "penstock:draft_tokens_total",
                      "Drafts verified, by their place after the last token.", drafts->n_drafted,
                      max_drafts);
    write_by_position(text, "penstock:draft_tokens_accepted_total", "Those of them that stood.",
                      drafts->n_accepted, max_drafts);
}

void ps_metrics_write(const ps_metrics *metrics, const ps_census *census, const ps_service *service,
                      ps_buffer *text)
{
    ps_buffer labels = {0};
    write_labels(&labels, service->model_name);
    text->failed |= labels.failed;
    if (!labels.failed)
        write_vllm(metrics, census, labels.data, text);
    write_llamacpp(metrics, census, text);
    write_snapshots(census, &service->engine->limits, text);
    write_drafts(&census->drafts, service->engine->limits.max_drafts, text);
    ps_buffer_free(&labels);
}
