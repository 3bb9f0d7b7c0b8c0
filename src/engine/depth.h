/* How many drafts pay: from how often they have stood, and from what they have cost.
 *
 * Time counts in plain steps at the present load. With k drafts for each sequence, a step is taken
 * to cost 1 + slope * k, and each load's slope is measured between neighbouring steps. */
#ifndef PS_ENGINE_DEPTH_H
#define PS_ENGINE_DEPTH_H

#include "plan/drafting.h"

enum { PS_DRAFT_CLASSES = 4, PS_LOADS = 12 };

/* Recent guesses, in classes of the drafter's choosing. Older ones count for less. */
typedef struct {
    float n_held[PS_DRAFT_CLASSES], n_tried[PS_DRAFT_CLASSES];
} ps_record;

/* A record of all sequences, before there is any. */
ps_record ps_record_prior(const float chances[PS_DRAFT_CLASSES]);
/* A sequence's own record starts as zeros, and leans on the shared one while it is short. */
void ps_record_add(ps_record *own, ps_record *shared, int32_t class, bool held);
float ps_record_chance(const ps_record *own, const ps_record *shared, int32_t class);

/* A model's drafts are classed by their index. Where later ones haven't been tried of late, they
 * are taken to do about as well as the one before. */
void ps_record_add_draft(ps_record *own, ps_record *shared, int32_t index, bool stood);
/* For each index, the chance that the draft stands, and so all before it. */
void ps_record_draft_chances(const ps_record *own, const ps_record *shared,
                             float chances[PS_MAX_DRAFTS]);

typedef struct {
    int32_t n_decoding; /* sequences */
    int32_t n_drafts;   /* of them all */
    int32_t n_prompt_rows;
    bool catches_up; /* the drafter had work that the drafts don't account for */
} ps_step_load;

typedef struct {
    struct {
        float slope;
        int32_t n_steps, next_plain; /* steps with drafts, and when the next goes without */
    } loads[PS_LOADS];               /* by the logarithm of the sequences that decode */
    float drafter_share;             /* its weights over the target's */
    double step_seconds;             /* of the latest plain step, or an estimate */
    double prompt_row_seconds;
    float credit;             /* what may be spent on finding out whether drafts pay again */
    int32_t n_stood;          /* drafts, since the last step was timed */
    float allowance;          /* what drafts may yet lose; below 0 there are none */
    double plain_seconds;     /* of the latest step without drafts */
    int32_t n_plain_decoding; /* in that step */

    int32_t n_decoding; /* in the step being planned */
    bool is_plain;      /* it has no drafts, as a yardstick */
    ps_step_load last;
    double last_seconds;
} ps_depth;

ps_depth ps_depth_start(bool is_gpu, float drafter_share);
void ps_depth_begin_step(ps_depth *depth, int32_t n_decoding);

/* What a sequence could draft. */
typedef struct {
    int32_t most;
    float chances[PS_MAX_DRAFTS]; /* that a draft stands, and so all before it */
    bool needs_probes;            /* the chances are learned only by drafting */
    /* Rows that a draft model must read first, and the steps for which it has put that off. */
    int32_t n_unread, n_waited;
} ps_depth_offer;

int32_t ps_depth_choose(ps_depth *depth, const ps_depth_offer *offer);
/* A draft has stood, which pays for some probes. */
void ps_depth_reward(ps_depth *depth);
/* Hears of each step, in order. */
void ps_depth_time_step(ps_depth *depth, ps_step_load load, double seconds);

#endif
