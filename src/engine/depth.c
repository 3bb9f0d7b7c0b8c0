#include "engine/depth.h"

#include <math.h>

#include "base/memory.h"

enum { RAREST_PLAIN_STEP = 128, LEAST_TIMED_PROMPT_ROWS = 16 };

static const float OWN_MEMORY = 0.95f, SHARED_MEMORY = 0.99f;
static const float PRIOR_TRIES = 3;
/* A smaller gain is within the error of the estimates. */
static const float LEAST_SPEEDUP = 1.06f;
/* Of the time of steps without drafts. */
static const float PROBE_SHARE = 0.01f;
/* In plain steps. One slow step must not end all probes for long. */
static const float MOST_DEBT = 4;
/* Drafts may lose this share of the time, and so many plain steps of it in a row. What they have
 * gained raises that, so that a run of bad luck doesn't stop drafts that pay. */
static const float LOSS_SHARE = 0.02f, FIRST_ALLOWANCE = 3, MOST_ALLOWANCE = 16;
static const float LEAST_SLOPE = 0.01f, MOST_SLOPE = 4;

/* ---- Chances ---- */

ps_record ps_record_prior(const float chances[PS_DRAFT_CLASSES])
{
    ps_record record;
    for (int i = 0; i < PS_DRAFT_CLASSES; i++) {
        record.n_tried[i] = PRIOR_TRIES;
        record.n_held[i] = PRIOR_TRIES * chances[i];
    }
    return record;
}

static void add_guess(ps_record *record, int32_t class, bool held, float memory)
{
    record->n_held[class] = record->n_held[class] * memory + (float)held;
    record->n_tried[class] = record->n_tried[class] * memory + 1;
}

void ps_record_add(ps_record *own, ps_record *shared, int32_t class, bool held)
{
    add_guess(own, class, held, OWN_MEMORY);
    add_guess(shared, class, held, SHARED_MEMORY);
}

static float leaning(const ps_record *record, int32_t class, float prior)
{
    return (record->n_held[class] + PRIOR_TRIES * prior) / (record->n_tried[class] + PRIOR_TRIES);
}

float ps_record_chance(const ps_record *own, const ps_record *shared, int32_t class)
{
    return leaning(own, class, shared->n_held[class] / shared->n_tried[class]);
}

void ps_record_add_draft(ps_record *own, ps_record *shared, int32_t index, bool stood)
{
    ps_record_add(own, shared, PS_MIN(index, PS_DRAFT_CLASSES - 1), stood);
    for (int i = 1; index == 0 && i < PS_DRAFT_CLASSES; i++) {
        own->n_held[i] *= SHARED_MEMORY;
        own->n_tried[i] *= SHARED_MEMORY;
        shared->n_held[i] *= SHARED_MEMORY;
        shared->n_tried[i] *= SHARED_MEMORY;
    }
}

void ps_record_draft_chances(const ps_record *own, const ps_record *shared,
                             float chances[PS_MAX_DRAFTS])
{
    float chance = chances[0] = ps_record_chance(own, shared, 0);
    for (int i = 1; i < PS_MAX_DRAFTS; i++) {
        if (i < PS_DRAFT_CLASSES)
            chance = leaning(own, i, leaning(shared, i, 0.95f * chance));
        chances[i] = chances[i - 1] * chance;
    }
}

/* ---- Costs ---- */

static int load_of(int32_t n_decoding)
{
    int load = 0;
    while (load < PS_LOADS - 1 && n_decoding >> (load + 1))
        load++;
    return load;
}

ps_depth ps_depth_start(bool is_gpu, float drafter_share)
{
    ps_depth depth = {.drafter_share = drafter_share, .allowance = FIRST_ALLOWANCE};
    /* What a further row adds to a step of one. A full step costs the same for each of its rows. */
    const float row_cost = is_gpu ? 0.03f : 0.25f;
    for (int load = 0; load < PS_LOADS; load++) {
        const float rows_cost = row_cost * (float)(1 << load);
        depth.loads[load].slope = drafter_share + rows_cost / (1 - row_cost + rows_cost);
        depth.loads[load].next_plain = 2;
    }
    return depth;
}

void ps_depth_begin_step(ps_depth *depth, int32_t n_decoding)
{
    const int load = load_of(n_decoding);
    const int32_t n_steps = depth->loads[load].n_steps;
    depth->n_decoding = n_decoding;
    depth->is_plain = n_steps >= depth->loads[load].next_plain;
    if (depth->is_plain) {
        depth->loads[load].next_plain = PS_MIN(2 * n_steps, RAREST_PLAIN_STEP);
        depth->loads[load].n_steps = 0;
    }
}

/* In steps of this one sequence. */
static float reading_cost(const ps_depth *depth, int32_t n_rows)
{
    if (depth->step_seconds <= 0)
        return 0;
    const double seconds = depth->drafter_share * depth->prompt_row_seconds * n_rows;
    return (float)(seconds / depth->step_seconds * depth->n_decoding);
}

int32_t ps_depth_choose(ps_depth *depth, const ps_depth_offer *offer)
{
    if (offer->most == 0 || depth->is_plain || depth->allowance < 0)
        return 0;
    const float slope = depth->loads[load_of(depth->n_decoding)].slope;
    const float reading = reading_cost(depth, offer->n_unread);
    int32_t best = 0;
    float n_tokens = 1, best_speedup = LEAST_SPEEDUP;
    for (int32_t n_drafts = 1; n_drafts <= offer->most; n_drafts++) {
        n_tokens += offer->chances[n_drafts - 1];
        const float speedup = n_tokens / (1 + slope * (float)n_drafts);
        if (speedup > best_speedup) {
            best = n_drafts;
            best_speedup = speedup;
        }
    }
    /* A reply may end at any time, so reading waits until it would have paid for itself. */
    if (best > 0)
        return (float)(offer->n_waited + 1) * (1 - 1 / best_speedup) >= reading ? best : 0;

    /* The slope may be wrong too, unless the drafts wouldn't pay even for free. */
    const float probe = (slope + reading) / (float)depth->n_decoding;
    if (depth->credit < probe || (!offer->needs_probes && offer->chances[0] < 0.5f))
        return 0;
    depth->credit -= probe;
    return 1;
}

void ps_depth_reward(ps_depth *depth)
{
    depth->n_stood++;
    if (depth->credit < 1)
        depth->credit += 0.5f / (float)PS_MAX(depth->n_decoding, 1);
}

/* One step's time may be off by any amount, so each pair moves the slope by a bounded factor. True
 * if drafts seem to cost much more than was thought. */
static bool measure_slope(float *slope, double drafts, double seconds, double other_drafts,
                          double other_seconds)
{
    const double difference = drafts - other_drafts;
    const double plain = (other_seconds * drafts - seconds * other_drafts) / difference;
    const double measured = plain > 0 ? (seconds - other_seconds) / difference / plain : MOST_SLOPE;
    const double factor = PS_MIN(PS_MAX(measured / *slope, 1 / 3.), 3);
    const double moved = *slope * pow(factor, PS_MIN(0.2 * fabs(difference), 0.4));
    *slope = (float)PS_MIN(PS_MAX(moved, LEAST_SLOPE), MOST_SLOPE);
    return factor > 1.5 && fabs(difference) >= 1;
}

/* A pass has a cost of its own besides that of its rows, which no estimate has. So what a step in
 * which the drafter read took beyond its drafts comes out of the time for probes. But if a draft
 * stood, another probe should follow at once: it needs no reading, and so can measure the slope. */
static void settle_reading(ps_depth *depth, ps_step_load load, double seconds)
{
    const double slope = depth->loads[load_of(load.n_decoding)].slope;
    const double excess =
        seconds / depth->step_seconds - 1 - slope * load.n_drafts / load.n_decoding;
    if (depth->n_stood > 0)
        depth->credit = (float)PS_MAX(depth->credit, 2 * slope / load.n_decoding);
    else
        depth->credit = (float)PS_MAX(depth->credit - PS_MAX(excess, 0), -MOST_DEBT);
}

/* The slope overlooks what a step pays for having any draft: on an H100, one among 32 sequences
 * adds a quarter. So the tokens that drafts gave are also set against the time that they took. A
 * step that was slow for another reason counts for at most one more than was expected. */
static void settle_allowance(ps_depth *depth, ps_step_load load, double seconds)
{
    const double n_decoding = load.n_decoding;
    double gain = depth->allowance < FIRST_ALLOWANCE ? LOSS_SHARE : 0;
    if (load.n_drafts == 0) {
        depth->plain_seconds = seconds;
        depth->n_plain_decoding = load.n_decoding;
    } else if (fabs(depth->n_plain_decoding - n_decoding) <= n_decoding / 8) {
        const double slope = depth->loads[load_of(load.n_decoding)].slope;
        const double most_cost = 1 + slope * load.n_drafts / n_decoding;
        gain += depth->n_stood / n_decoding - PS_MIN(seconds / depth->plain_seconds - 1, most_cost);
    }
    depth->allowance = (float)PS_MIN(depth->allowance + gain, MOST_ALLOWANCE);
}

static bool only_decodes(ps_step_load load)
{
    return load.n_decoding > 0 && load.n_prompt_rows == 0 && !load.catches_up;
}

void ps_depth_time_step(ps_depth *depth, ps_step_load load, double seconds)
{
    const ps_step_load last = depth->last;
    const int index = load_of(load.n_decoding);
    if (load.n_prompt_rows >= LEAST_TIMED_PROMPT_ROWS)
        depth->prompt_row_seconds = seconds / (load.n_prompt_rows + load.n_decoding);
    if (load.catches_up && load.n_decoding > 0 && load.n_prompt_rows == 0 &&
        depth->step_seconds > 0)
        settle_reading(depth, load, seconds);
    if (only_decodes(load)) {
        settle_allowance(depth, load, seconds);
        const double n_decoding = load.n_decoding, drafts = load.n_drafts / n_decoding;
        const bool is_pair = only_decodes(last) && last.n_decoding == load.n_decoding &&
                             last.n_drafts != load.n_drafts;
        if (is_pair && measure_slope(&depth->loads[index].slope, drafts, seconds,
                                     last.n_drafts / n_decoding, depth->last_seconds))
            depth->loads[index].next_plain = PS_MIN(depth->loads[index].next_plain, 8);
        depth->step_seconds = seconds / (1 + depth->loads[index].slope * drafts);
    }
    depth->loads[index].n_steps += load.n_drafts > 0;
    if (load.n_decoding > 0 && load.n_drafts == 0)
        depth->credit += PROBE_SHARE;
    depth->n_stood = 0;
    depth->last = load;
    depth->last_seconds = seconds;
}
