/* The server's measures, which docs/metrics.md lists. The HTTP thread alone uses them. */
#ifndef PS_SERVER_RUNNER_METRICS_H
#define PS_SERVER_RUNNER_METRICS_H

#include "server/runner/driver.h"

enum { PS_N_HISTOGRAMS = 11, PS_MAX_BUCKETS = 24, PS_N_FINISH_REASONS = 4 };

typedef struct {
    int64_t counts[PS_MAX_BUCKETS]; /* not cumulative */
    double sum;
} ps_histogram;

/* Starts as {0}. As in vLLM, each choice counts as a request. */
typedef struct {
    int64_t n_submitted;
    int64_t n_prompt, n_queried, n_cached, n_generated, most_tokens;
    int64_t n_finished[PS_N_FINISH_REASONS];
    double prompt_seconds, reply_seconds;
    ps_histogram histograms[PS_N_HISTOGRAMS];
} ps_metrics;

/* Once the outcome has the note. `earlier_seconds` were the choice's reply_seconds before. */
void ps_metrics_count_update(ps_metrics *metrics, const ps_note *note, const ps_update *update,
                             double earlier_seconds);
void ps_metrics_count_release(ps_metrics *metrics, const ps_job *job, bool has_failed);
void ps_metrics_write(const ps_metrics *metrics, const ps_census *census, const ps_service *service,
                      ps_buffer *text);

#endif
