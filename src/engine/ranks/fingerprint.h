/* Numbers by which ranks tell that they have different files. They guard against slips only. */
#ifndef PS_ENGINE_RANKS_FINGERPRINT_H
#define PS_ENGINE_RANKS_FINGERPRINT_H

#include "plan/plan.h"

/* Of the running program's whole file. */
ps_status ps_fingerprint_program(uint64_t *fingerprint, ps_error *error);
/* Of the ops, the vectors, all matrices' shapes and formats, and samples of their values. */
ps_status ps_fingerprint_plan(const ps_plan *plan, uint64_t *fingerprint, ps_error *error);

#endif
