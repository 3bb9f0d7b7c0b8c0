/* The idle guard: repeats a measurement that others disturbed, and says whether they did. It only
 * observes. */
#ifndef PS_MEASURE_GUARD_H
#define PS_MEASURE_GUARD_H

#include "backends/backend.h"
#include "base/json.h"

/* From best to worst. */
typedef enum { PS_IDLE_CLEAN, PS_IDLE_UNKNOWN, PS_IDLE_CONTENDED } ps_idleness;

/* Of one measurement or of several together. Starts as {0}. */
typedef struct {
    ps_idleness state; /* the worst among the attempts whose figures were kept */
    char reason[160];  /* unless it is clean */
    int32_t n_attempts, n_contended_attempts;
} ps_verdict;

/* Where the facts come from. */
typedef struct {
    const char *cpu_times, *nvml_library, *kfd_folder;
} ps_guard_sources;

typedef struct {
    const ps_settings *settings; /* for the retries and the log */
    unsigned pci_vendor;         /* 0 when the CPU does the work */
    char pci_address[sizeof((ps_backend *)0)->pci_address];
    ps_guard_sources sources;
    ps_backend *backend; /* or NULL; the ranks that it leads are no others */
} ps_guard;

ps_guard ps_guard_for(const ps_settings *settings, ps_backend *backend);

typedef ps_status ps_attempt_fn(void *user, ps_error *error);

/* Calls `attempt` until nobody disturbed it or the retries are spent, and adds the result to
 * `verdict`. If that was contended already, no retry could make it clean, and there is none. */
ps_status ps_guard_run(const ps_guard *guard, ps_attempt_fn *attempt, void *user,
                       ps_verdict *verdict, ps_error *error);

const char *ps_idleness_name(ps_idleness state);
/* The first takes the state alone, and the second the counts too. */
void ps_verdict_keep_worse(ps_verdict *total, const ps_verdict *part);
void ps_verdict_add(ps_verdict *total, const ps_verdict *part);

typedef struct {
    char text[256];
} ps_sentence;

ps_sentence ps_verdict_sentence(const ps_verdict *verdict);
/* As the members idle, idle_reason, attempts and contended_attempts. */
void ps_verdict_to_json(const ps_verdict *verdict, json_object *object);
ps_verdict ps_verdict_from_json(const json_object *object);

#endif
