/* Gives decoding sequences their drafts, and plans the drafter's steps around the target's.
 *
 *   reading   a draft model catches up with sequences that it has fallen behind
 *   first     the rows since the drafter last ran, up to the latest token. The last gives a draft
 *   further   one step for each further draft. The next first step does these rows again, with
 *             the tokens that stood and the target's own hidden states
 *   (the target's step)
 *   keep-up   an MTP layer takes the rows whose next tokens are known, such as a prompt's. So does
 *             a draft model with window pages, which would be gone if it fell behind
 *
 * Nothing here can change a sequence's tokens: at worst its drafts are poor. */
#ifndef PS_ENGINE_SPECULATION_H
#define PS_ENGINE_SPECULATION_H

#include "backends/backend.h"
#include "engine/sequence.h"

typedef struct {
    ps_speculate drafter; /* never PS_SPECULATE_AUTO */
    int32_t min_drafts, max_drafts;
    /* For a benchmark: each draft stands with this chance, if those before it do. */
    ps_optional_real imposed_acceptance;
} ps_speculation;

/* Since the engine was loaded, by a draft's place after its sequence's last token. */
typedef struct {
    int64_t n_drafted[PS_MAX_DRAFTS], n_accepted[PS_MAX_DRAFTS];
    int64_t n_refuted[PS_MAX_DRAFTS]; /* wrong, though those before them stood */
} ps_draft_counts;

/* One step of the target, and the drafter's around it, in order. */
typedef struct {
    ps_step steps[PS_MAX_DRAFTER_STEPS + 1];
    int32_t n_steps;
} ps_round;

typedef struct ps_speculator ps_speculator;

/* Borrows the plan and the cache. NULL without memory. */
ps_speculator *ps_speculator_create(const ps_speculation *speculation, const ps_plan *plan,
                                    const ps_limits *limits, bool is_gpu, ps_cache *cache);
void ps_speculator_destroy(ps_speculator *speculator);
const ps_draft_counts *ps_speculator_counts(const ps_speculator *speculator);

/* The sequence has got a slot and its cached pages. With `is_read`, they count as read by the
 * drafter too. */
void ps_speculator_admit(ps_speculator *speculator, ps_sequence *sequence, bool is_read);

/* The committed rows, but for the last few if a drafter with window pages has yet to run them. */
int32_t ps_speculator_rows_done(const ps_speculator *speculator, const ps_sequence *sequence);

/* Planning a round takes these four in turn, the middle two for each sequence that decodes. */
void ps_speculator_begin(ps_speculator *speculator, int32_t n_decoding);
/* How many drafts, up to `most`, should follow the sequence's next row. */
int32_t ps_speculator_choose(ps_speculator *speculator, ps_sequence *sequence, int32_t most);
/* Appends them, or fewer, to that row's span. */
void ps_speculator_add_drafts(const ps_speculator *speculator, ps_sequence *sequence,
                              int32_t n_drafts, ps_span *span);
/* `owners` has the sequence of each span. The round lasts until the next begins. */
ps_step_load ps_speculator_finish(ps_speculator *speculator, const ps_step *target,
                                  ps_sequence *const *owners, ps_round *round);

/* The target has drawn the token in the place of the span's draft `index`, and those before it
 * stood. */
void ps_speculator_judge(ps_speculator *speculator, ps_sequence *sequence, const ps_span *span,
                         int32_t index, bool stands);
void ps_speculator_time_round(ps_speculator *speculator, ps_step_load load, double seconds);

#endif
