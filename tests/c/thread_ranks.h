/* Ranks as threads of one process, behind one back end. It takes a whole plan, gives each rank its
 * shard and repeats every call on all of them. A result counts only if all ranks have its bits. */
#ifndef TESTS_THREAD_RANKS_H
#define TESTS_THREAD_RANKS_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backends/backend.h"
#include "base/memory.h"
#include "plan/shard.h"

enum { MOST_THREAD_RANKS = 8 };

typedef struct thread_ranks thread_ranks;
typedef struct thread_rank thread_rank;
typedef ps_status rank_call(thread_rank *rank);

struct thread_rank {
    ps_collectives collectives;
    thread_ranks *all;
    pthread_t thread;
    ps_backend *backend;
    ps_plan *shard;
    const void *given; /* to the running all-gather */
    size_t given_bytes;
    void *result; /* of the running call */
    ps_status status;
    ps_error error;
};

struct thread_ranks {
    ps_backend base;
    int32_t n_ranks;
    thread_rank ranks[MOST_THREAD_RANKS];
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_cond_t passed; /* the barrier where the ranks meet their caller, around each call */
    int32_t n_at_barrier;
    int64_t n_passes;
    int32_t n_waiting;
    int64_t n_meetings;     /* two for each all-gather */
    thread_rank *lost;      /* the first whose call failed */
    int64_t failing_gather; /* for a test: the last rank fails in this one, counted from 1 */

    const ps_plan *plan;
    int32_t n_outputs[2], n_submitted, n_collected; /* of the steps in flight */

    rank_call *call; /* NULL ends the threads. Its arguments: */
    const void *argument;
    int32_t output;
    ps_sampled *sampled;
};

/* What open_thread_ranks opens. */
static struct {
    ps_status (*open)(const ps_settings *settings, ps_backend **backend, ps_error *error);
    int32_t n_ranks;
} thread_ranks_wanted;

/* ---- Collectives ---- */

static inline ps_status ranks_meet(thread_ranks *all, ps_error *error)
{
    pthread_mutex_lock(&all->lock);
    const int64_t meeting = all->n_meetings;
    if (!all->lost && ++all->n_waiting == all->n_ranks) {
        all->n_waiting = 0;
        all->n_meetings++;
        pthread_cond_broadcast(&all->changed);
    }
    while (all->n_meetings == meeting && !all->lost)
        pthread_cond_wait(&all->changed, &all->lock);
    const bool met = all->n_meetings > meeting;
    pthread_mutex_unlock(&all->lock);
    return met ? PS_OK : PS_FAIL(error, PS_ERROR_DEVICE, "another rank is lost");
}

static inline ps_status ranks_gather(ps_collectives *collectives, const void *own, size_t bytes,
                                     void *gathered, ps_error *error)
{
    thread_rank *rank = (thread_rank *)collectives;
    thread_ranks *all = rank->all;
    if (collectives->rank == all->n_ranks - 1 && all->n_meetings / 2 + 1 == all->failing_gather)
        return PS_FAIL(error, PS_ERROR_DEVICE, "the link is down");
    rank->given = own;
    rank->given_bytes = bytes;
    PS_TRY(ranks_meet(all, error));
    bool sizes_agree = bytes > 0;
    for (int32_t i = 0; i < all->n_ranks; i++)
        sizes_agree &= all->ranks[i].given_bytes == bytes;
    for (int32_t i = 0; sizes_agree && i < all->n_ranks; i++)
        memcpy((char *)gathered + i * bytes, all->ranks[i].given, bytes);
    PS_TRY(ranks_meet(all, error));
    return sizes_agree ? PS_OK : PS_FAIL(error, PS_ERROR_DEVICE, "the ranks' sizes differ");
}

/* ---- Repeating a call ---- */

static inline void ranks_pass_barrier(thread_ranks *all)
{
    pthread_mutex_lock(&all->lock);
    const int64_t pass = all->n_passes;
    if (++all->n_at_barrier > all->n_ranks) {
        all->n_at_barrier = 0;
        all->n_passes++;
        pthread_cond_broadcast(&all->passed);
    }
    while (all->n_passes == pass)
        pthread_cond_wait(&all->passed, &all->lock);
    pthread_mutex_unlock(&all->lock);
}

static inline void *ranks_thread(void *context)
{
    thread_rank *rank = context;
    thread_ranks *all = rank->all;
    for (ranks_pass_barrier(all); all->call; ranks_pass_barrier(all)) {
        rank->status = all->call(rank);
        pthread_mutex_lock(&all->lock);
        if (rank->status != PS_OK && !all->lost) {
            all->lost = rank;
            pthread_cond_broadcast(&all->changed);
        }
        pthread_mutex_unlock(&all->lock);
        ranks_pass_barrier(all);
    }
    return NULL;
}

/* Each rank's call writes `bytes` to its `result`, and all must write the same. */
static inline ps_status ranks_call(thread_ranks *all, rank_call *call, void *result, size_t bytes,
                                   ps_error *error)
{
    const int32_t n_ranks = all->n_ranks;
    const size_t pitch = PS_ROUND_UP(bytes + 1, 16);
    char *results = calloc(n_ranks, pitch);
    if (!results)
        return PS_FAIL_MEMORY(error);
    all->call = call;
    for (int32_t i = 0; i < n_ranks; i++)
        all->ranks[i].result = results + i * pitch;
    ranks_pass_barrier(all);
    ranks_pass_barrier(all);
    ps_status status = all->lost ? all->lost->status : PS_OK;
    if (all->lost)
        *error = all->lost->error;
    for (int32_t i = 1; i < n_ranks && status == PS_OK; i++)
        if (memcmp(results, results + i * pitch, bytes) != 0)
            status = PS_FAIL(error, PS_ERROR_DEVICE, "rank %d's result differs from rank 0's", i);
    if (result)
        memcpy(result, results, bytes);
    free(results);
    return status;
}

static inline ps_status rank_load(thread_rank *rank)
{
    const thread_ranks *all = rank->all;
    PS_TRY(
        ps_plan_shard(all->plan, rank->collectives.rank, all->n_ranks, &rank->shard, &rank->error));
    return rank->backend->ops->load(rank->backend, rank->shard, all->argument, &rank->error);
}

static inline ps_status ranks_load(ps_backend *backend, const ps_plan *plan,
                                   const ps_limits *limits, ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    all->plan = plan;
    all->argument = limits;
    return ranks_call(all, rank_load, NULL, 0, error);
}

static inline ps_status rank_submit(thread_rank *rank)
{
    return rank->backend->ops->submit(rank->backend, rank->all->argument, &rank->error);
}

static inline ps_status ranks_submit(ps_backend *backend, const ps_step *step, ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    int32_t n_outputs = 0;
    for (int32_t i = 0; i < step->n_spans; i++)
        n_outputs += step->spans[i].n_outputs;
    if (!step->drafts)
        all->n_outputs[all->n_submitted++ % 2] = n_outputs;
    all->argument = step;
    return ranks_call(all, rank_submit, NULL, 0, error);
}

static inline ps_status rank_draw(thread_rank *rank)
{
    return rank->backend->ops->draw(rank->backend, (const ps_token_set *const *)rank->all->argument,
                                    &rank->error);
}

static inline ps_status ranks_draw(ps_backend *backend, const ps_token_set *const *masks,
                                   ps_error *error)
{
    ((thread_ranks *)backend)->argument = (const void *)masks;
    return ranks_call((thread_ranks *)backend, rank_draw, NULL, 0, error);
}

/* Only the tokens are compared, since a ps_sampled has bytes that mean nothing. */
static inline ps_status rank_collect(thread_rank *rank)
{
    const int32_t n_outputs = rank->all->output;
    ps_sampled *sampled = calloc(n_outputs + 1, sizeof *sampled);
    if (!sampled)
        return PS_FAIL_MEMORY(&rank->error);
    const ps_status status = rank->backend->ops->collect(rank->backend, sampled, &rank->error);
    for (int32_t i = 0; i < n_outputs; i++)
        ((int32_t *)rank->result)[i] = sampled[i].token;
    if (rank->collectives.rank == 0 && n_outputs > 0)
        memcpy(rank->all->sampled, sampled, n_outputs * sizeof *sampled);
    free(sampled);
    return status;
}

static inline ps_status ranks_collect(ps_backend *backend, ps_sampled *sampled, ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    all->output = all->n_outputs[all->n_collected++ % 2];
    all->sampled = sampled;
    return ranks_call(all, rank_collect, NULL, all->output * sizeof(int32_t), error);
}

static inline ps_status rank_read_pooled(thread_rank *rank)
{
    return rank->backend->ops->read_pooled(rank->backend, rank->result, &rank->error);
}

static inline ps_status ranks_read_pooled(ps_backend *backend, float *rows, ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    const size_t count = all->n_outputs[all->n_collected++ % 2] * ps_plan_result_width(all->plan);
    return ranks_call(all, rank_read_pooled, rows, count * sizeof *rows, error);
}

static inline ps_status rank_read_logits(thread_rank *rank)
{
    return rank->backend->ops->read_logits(rank->backend, rank->all->output, rank->result,
                                           &rank->error);
}

static inline ps_status ranks_read_logits(ps_backend *backend, int32_t output, float *logits,
                                          ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    all->output = output;
    return ranks_call(all, rank_read_logits, logits, all->plan->vocab_size * sizeof *logits, error);
}

static inline ps_status rank_read_counts(thread_rank *rank)
{
    return rank->backend->ops->read_expert_counts(rank->backend, rank->result, &rank->error);
}

static inline ps_status ranks_read_counts(ps_backend *backend, uint32_t *counts, ps_error *error)
{
    thread_ranks *all = (thread_ranks *)backend;
    return ranks_call(all, rank_read_counts, counts,
                      ps_plan_routed_experts(all->plan) * sizeof *counts, error);
}

/* ---- Opening ---- */

static inline void ranks_destroy(ps_backend *backend)
{
    thread_ranks *all = (thread_ranks *)backend;
    all->call = NULL;
    ranks_pass_barrier(all);
    for (thread_rank *rank = all->ranks; rank < all->ranks + all->n_ranks; rank++) {
        pthread_join(rank->thread, NULL);
        if (rank->backend)
            rank->backend->ops->destroy(rank->backend);
        ps_plan_destroy(rank->shard);
    }
    pthread_cond_destroy(&all->changed);
    pthread_cond_destroy(&all->passed);
    pthread_mutex_destroy(&all->lock);
    free(all);
}

/* For ps_conformance's `open`. */
static inline ps_status open_thread_ranks(const ps_settings *settings, ps_backend **backend,
                                          ps_error *error)
{
    static const ps_backend_ops ops = {.destroy = ranks_destroy,
                                       .load = ranks_load,
                                       .submit = ranks_submit,
                                       .draw = ranks_draw,
                                       .collect = ranks_collect,
                                       .read_logits = ranks_read_logits,
                                       .read_pooled = ranks_read_pooled,
                                       .read_expert_counts = ranks_read_counts};
    thread_ranks *all = calloc(1, sizeof *all);
    if (!all)
        return PS_FAIL_MEMORY(error);
    all->n_ranks = thread_ranks_wanted.n_ranks;
    pthread_mutex_init(&all->lock, NULL);
    pthread_cond_init(&all->changed, NULL);
    pthread_cond_init(&all->passed, NULL);
    for (thread_rank *rank = all->ranks; rank < all->ranks + all->n_ranks; rank++) {
        rank->all = all;
        if (pthread_create(&rank->thread, NULL, ranks_thread, rank) != 0)
            abort();
    }
    for (int32_t i = 0; i < all->n_ranks; i++) {
        thread_rank *rank = &all->ranks[i];
        rank->collectives = (ps_collectives){i, all->n_ranks, .all_gather = ranks_gather};
        const ps_status status = thread_ranks_wanted.open(settings, &rank->backend, error);
        if (status != PS_OK) {
            rank->backend = NULL;
            ranks_destroy(&all->base);
            return status;
        }
        all->base = *rank->backend;
        rank->backend->collectives = &rank->collectives;
    }
    all->base.ops = &ops;
    *backend = &all->base;
    return PS_OK;
}

#endif
