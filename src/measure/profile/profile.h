/* The decode profiler's data. docs/profiling.md defines its figures and its files. */
#ifndef PS_MEASURE_PROFILE_PROFILE_H
#define PS_MEASURE_PROFILE_PROFILE_H

#include "measure/guard.h"

/* Of run.json and summary.json. New members don't change it. */
enum { PS_PROFILE_VERSION = 1 };

typedef enum {
    PS_UNIT_SSM,
    PS_UNIT_MOE,
    PS_UNIT_NORM_ROPE,
    PS_UNIT_ATTENTION,
    PS_UNIT_PRODUCTS,
    PS_UNIT_SAMPLER,
    PS_UNIT_OTHER,
    PS_N_UNITS,
} ps_unit;

extern const char *const ps_unit_names[PS_N_UNITS];

typedef struct {
    char name[40];
    ps_unit unit;
    double step_bytes; /* the least that it reads in a step */
} ps_role;

/* Every profile starts with these roles. No dispatch has the second. */
enum { PS_ROLE_COPY, PS_ROLE_LAST_GAP, PS_FIRST_PLAN_ROLE, PS_MAX_ROLES = 64 };

/* All that is known without a trace. */
typedef struct {
    char model[256], device[sizeof((ps_backend *)0)->description], unfused[64];
    int32_t batch, depth;
    int32_t n_steps;          /* in the window */
    int32_t n_trailing_steps; /* after it, which a GPU had begun; nothing follows them */
    double token_seconds;     /* P */
    double spread;            /* of the runs whose median that is */
    double bandwidth;         /* bytes/s */
    ps_verdict idle;

    int32_t n_roles, n_dispatches;
    ps_role roles[PS_MAX_ROLES];
    int32_t *dispatch_roles; /* [n_dispatches]: those of one step in order, without its copies */
} ps_plain_run;

typedef struct {
    int64_t start_ns, end_ns;
} ps_window;

/* A dispatch's part of the window: the gap before it, and then the time that no earlier one has. */
typedef struct {
    const ps_dispatch *dispatch;
    int64_t gap_start_ns, start_ns, end_ns;
} ps_charge;

typedef struct {
    int64_t n_dispatches; /* that start in the window */
    int64_t busy_ns, gap_ns;
} ps_tally;

typedef struct {
    ps_charge *charges; /* in order */
    size_t n_charges;
    ps_tally roles[PS_MAX_ROLES];
    int64_t busy_ns;     /* B, found without the charges */
    int64_t residual_ns; /* all gaps - (W - B) */
    int64_t n_straddling;
} ps_account;

/* Starts as {0}. */
typedef struct {
    ps_plain_run plain;
    const char *tracer;
    ps_verdict trace_idle;
    ps_trace trace;
    ps_window window;
    ps_account account;
} ps_profile;

void ps_profile_release(ps_profile *profile);

/* ---- record.c ---- */

/* Decodes plainly, and then with a trace unless the settings say not to. */
ps_status ps_profile_record(const ps_settings *settings, ps_profile *profile, ps_error *error);

/* ---- roles.c ---- */

void ps_profile_start_roles(ps_plain_run *plain);
/* PS_NONE if there is none of that name, or the name is NULL. */
int32_t ps_profile_find_role(const ps_plain_run *plain, const char *name);
/* From the action of each dispatch of a step, and the run's sizes. */
ps_status ps_profile_set_roles(const ps_plan *plan, const ps_actions *dispatches,
                               ps_plain_run *plain, ps_error *error);
/* Sorts the trace, drops what came before the window's first step, and gives the rest their roles
 * and steps. `steps` gets the time from the end of the step before to the end of the last. */
ps_status ps_profile_match_trace(const ps_plain_run *plain, ps_trace *trace, ps_window *steps,
                                 ps_error *error);

/* ---- account.c ---- */

/* By start, and then by end. */
void ps_trace_sort(ps_trace *trace);
/* The trace is sorted and has its roles. The account borrows it; free() its charges. */
ps_status ps_account_for(const ps_trace *trace, ps_window window, ps_account *account,
                         ps_error *error);

/* ---- import.c ---- */

/* Reads the kernel trace of rocprofv3 or Nsight Systems into a profile that has its plain run. */
ps_status ps_profile_import(const char *path, ps_profile *profile, ps_error *error);

/* ---- summary.c, perfetto.c and page.c ---- */

/* NULL without memory. */
json_object *ps_profile_summary(const ps_profile *profile);
void ps_profile_write_perfetto(const ps_profile *profile, ps_buffer *text);
void ps_profile_write_page(const ps_profile *profile, const json_object *summary, ps_buffer *text);

/* ---- files.c ---- */

/* The members that run.json and summary.json share. */
json_object *ps_profile_describe(const ps_plain_run *plain);
/* Makes the folder if need be, and checks that it can be written. */
ps_status ps_profile_prepare_folder(const char *folder, ps_error *error);
/* With no summary, only the plain run. */
ps_status ps_profile_store(const char *folder, const ps_profile *profile, json_object *summary,
                           ps_error *error);
/* `path` is a profile's folder, or the file in it. */
ps_status ps_profile_read_plain_run(const char *path, ps_plain_run *plain, ps_error *error);
ps_status ps_profile_read_summary(const char *path, json_object **summary, ps_error *error);

#endif
