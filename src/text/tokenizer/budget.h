/* The work that one text may take. A file's patterns and longest tokens could otherwise make the
 * time grow with the square of a text's length, and its steps make a text grow without end. */
#ifndef PS_TEXT_TOKENIZER_BUDGET_H
#define PS_TEXT_TOKENIZER_BUDGET_H

#include "base/error.h"

/* Published tokenizers take some tens of steps for a byte. */
enum { PS_BUDGET_BASE_STEPS = 100 * 1000 * 1000, PS_BUDGET_STEPS_PER_BYTE = 1000 };

/* A step is a byte that is read or compared, or an item of a pattern that is tried. */
typedef struct {
    int64_t steps_left;
} ps_budget;

static inline ps_budget ps_budget_for(size_t n_bytes)
{
    return (ps_budget){PS_BUDGET_BASE_STEPS + PS_BUDGET_STEPS_PER_BYTE * (int64_t)n_bytes};
}

/* False once the budget is overdrawn. */
static inline bool ps_budget_take(ps_budget *budget, size_t n_steps)
{
    budget->steps_left -= (int64_t)n_steps;
    return budget->steps_left >= 0;
}

static inline ps_status ps_budget_spend(ps_budget *budget, size_t n_steps, ps_error *error)
{
    if (ps_budget_take(budget, n_steps))
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_FORMAT,
                   "the tokenizer passes its limit on this text: %d steps, and %d for each byte",
                   PS_BUDGET_BASE_STEPS, PS_BUDGET_STEPS_PER_BYTE);
}

#endif
