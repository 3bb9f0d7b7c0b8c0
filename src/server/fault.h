/* Why a request failed, before any protocol has given that its shape. */
#ifndef PS_SERVER_FAULT_H
#define PS_SERVER_FAULT_H

#include "base/error.h"

typedef struct {
    ps_error error;
    /* The HTTP status. 0 leaves it to the error's code: 400 for an argument, for the context and
     * for what is unsupported, 503 for memory, and else 500. */
    int status;
    int64_t n_prompt, n_context; /* with PS_ERROR_CONTEXT */
} ps_fault;

static inline int ps_fault_status(const ps_fault *fault)
{
    if (fault->status)
        return fault->status;
    switch (fault->error.code) {
    case PS_ERROR_ARGUMENT:
    case PS_ERROR_CONTEXT:
    case PS_ERROR_UNSUPPORTED:
        return 400;
    case PS_ERROR_MEMORY:
        return 503;
    default:
        return 500;
    }
}

#endif
