/* The sampler's tuner: times both routes on one device, and finds that device's cap. */
#ifndef PS_MEASURE_TUNE_H
#define PS_MEASURE_TUNE_H

#include "engine/tuning.h"
#include "measure/guard.h"

typedef enum {
    PS_TUNE_TOP_P,
    PS_TUNE_MIN_P,
    PS_TUNE_JOINT, /* top-k and top-p: the combination that decides the cap */
    PS_TUNE_JOINT_MIN_P,
    PS_TUNE_N_FILTERS,
} ps_tune_filters;

typedef enum { PS_TUNE_PEAKED, PS_TUNE_FLAT, PS_TUNE_N_SHAPES } ps_tune_shape;

enum {
    PS_TUNE_N_BATCHES = 3,
    PS_TUNE_MAX_BATCH = 8,
    /* From this vocabulary up, an end-to-end decode must agree with the cells. */
    PS_TUNE_CONFIRM_FROM = 128256,
};

extern const int32_t ps_tune_batches[PS_TUNE_N_BATCHES];

/* The two routes' times for one step, from several pairs of runs. */
typedef struct {
    float select_us, rejection_us; /* medians */
    float ratio;                   /* select's time over rejection's: the median over the pairs */
    float spread;                  /* the interquartile range of those ratios */
} ps_route_times;

/* All zero when it is not measured. */
typedef struct {
    ps_route_times isolated; /* the sampler alone, each step awaited */
    ps_route_times queued;   /* the sampler alone, steps back to back */
    ps_route_times decode;   /* a whole pipelined decode step of a small model */
    float rounds;            /* the rejection route's mean for a draw */
} ps_tune_cell;

typedef struct {
    ps_tune_cell cells[PS_TUNE_N_BATCHES][PS_TUNE_N_FILTERS][PS_TUNE_N_SHAPES];
    ps_route_times end_to_end; /* of one sequence of a realistic model; zero when not needed */
} ps_tune_vocabulary;

typedef struct {
    char device[sizeof((ps_backend *)0)->identity];
    ps_tune_vocabulary vocabularies[PS_TUNING_N_VOCABULARIES];
    int32_t cap;
    ps_verdict idle;
} ps_tune_report;

/* Measures every cell on the settings' device. It stores nothing. */
ps_status ps_tune_run(const ps_settings *settings, ps_tune_report *report, ps_error *error);

/* ---- The cap's rule ---- */

/* True when rejection is at least as fast in every joint cell, whatever the batch and logits. */
bool ps_tune_cells_win(const ps_tune_vocabulary *vocabulary);
/* The largest vocabulary that wins and is confirmed, along with all before it; or 0. */
int32_t ps_tune_cap(const ps_tune_vocabulary vocabularies[PS_TUNING_N_VOCABULARIES]);

#endif
