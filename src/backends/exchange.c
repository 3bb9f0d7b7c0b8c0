#include "backends/exchange.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "plan/shard.h"

enum { OWN = -1, LANES = 8 };

size_t ps_exchange_memory_floats(const ps_plan *plan, const ps_limits *limits)
{
    return (1 + plan->n_ranks) *
           ps_plan_exchange_floats(plan, limits->max_rows, limits->max_outputs);
}

ps_status ps_exchange_check_rank(const ps_backend *backend, const ps_plan *plan, ps_error *error)
{
    const ps_collectives *ranks = backend->collectives;
    if (plan->n_ranks && (!ranks || ranks->rank != plan->rank || ranks->n_ranks != plan->n_ranks))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the back end is not rank %d of %d, as its plan is", plan->rank,
                       plan->n_ranks);
    return PS_OK;
}

/* `rank` may be OWN. */
static float *row_of(const ps_exchange *exchange, int32_t rank, int32_t row)
{
    return exchange->memory +
           ((size_t)(1 + rank) * exchange->n_rows + row) * ps_exchange_floats(exchange->op);
}

static size_t logit_bytes(const ps_exchange *exchange, int32_t rank)
{
    const int32_t width = exchange->op->width;
    return PS_MIN(width, exchange->plan->vocab_size - rank * width) * sizeof(float);
}

static float sum_of_squares(const float *values, int32_t size)
{
    float sums[LANES] = {0}, total = 0;
    for (int32_t i = 0; i < size; i++)
        sums[i % LANES] += values[i] * values[i];
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total;
}

void ps_exchange_give(const ps_exchange *exchange, int32_t row, const float *input)
{
    const size_t width = exchange->op->width;
    const int32_t rank = exchange->plan->rank;
    float *own = row_of(exchange, OWN, row);
    if (exchange->op->kind == PS_EXCHANGE_SUM)
        memcpy(own, input, width * sizeof *own);
    else if (exchange->op->kind == PS_EXCHANGE_NORM)
        *own = sum_of_squares(input, exchange->op->width);
    else
        memcpy(own, input + rank * width, logit_bytes(exchange, rank));
}

ps_status ps_exchange_gather(const ps_exchange *exchange, ps_collectives *collectives,
                             ps_error *error)
{
    const size_t count = (size_t)exchange->n_rows * ps_exchange_floats(exchange->op);
    if (count == 0)
        return PS_OK;
    return collectives->all_gather(collectives, exchange->memory, count * sizeof(float),
                                   exchange->memory + count, error);
}

/* The inner loop has a fixed length so that the compiler makes vectors of it. */
static void add(const float *restrict values, int32_t size, float *restrict sums)
{
    for (; size >= LANES; size -= LANES, values += LANES, sums += LANES)
        for (int i = 0; i < LANES; i++)
            sums[i] += values[i];
    for (int32_t i = 0; i < size; i++)
        sums[i] += values[i];
}

/* Adds up consecutive ranks' rows, in the place of the first's. */
static const float *sum_ranks(const ps_exchange *exchange, int32_t row, int32_t first,
                              int32_t count)
{
    float *sums = row_of(exchange, first, row);
    for (int32_t rank = first + 1; rank < first + count; rank++)
        add(row_of(exchange, rank, row), ps_exchange_floats(exchange->op), sums);
    return sums;
}

static void take_norm(const ps_exchange *exchange, int32_t row, float *values)
{
    const ps_exchange_op *op = exchange->op;
    const int32_t first = exchange->plan->rank / op->n_sharing * op->n_sharing;
    const float squares = *sum_ranks(exchange, row, first, op->n_sharing);
    const float scale = 1 / sqrtf(squares / (float)(op->n_sharing * op->width) + op->norm.epsilon);
    const float *weight = exchange->plan->vectors[op->norm.weight].values;
    for (int32_t i = 0; i < op->width; i++)
        values[i] = values[i] * scale * weight[i];
}

void ps_exchange_take(const ps_exchange *exchange, int32_t row, float *output)
{
    const ps_exchange_op *op = exchange->op;
    const int32_t n_ranks = exchange->plan->n_ranks;
    if (op->kind == PS_EXCHANGE_NORM)
        take_norm(exchange, row, output);
    else if (op->kind == PS_EXCHANGE_LOGITS)
        for (int32_t rank = 0; rank < n_ranks; rank++)
            memcpy(output + (size_t)rank * op->width, row_of(exchange, rank, row),
                   logit_bytes(exchange, rank));
    else if (op->accumulate)
        add(sum_ranks(exchange, row, 0, n_ranks), op->width, output);
    else
        memcpy(output, sum_ranks(exchange, row, 0, n_ranks), op->width * sizeof *output);
}
