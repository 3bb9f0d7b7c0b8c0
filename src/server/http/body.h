/* From the bytes of a request's body to its JSON object, within a budget of memory. */
#ifndef PS_SERVER_HTTP_BODY_H
#define PS_SERVER_HTTP_BODY_H

#include <stdatomic.h>

#include "base/json.h"
#include "server/fault.h"

/* The memory of all bodies. Any thread may use it. */
typedef struct {
    size_t limit_bytes;
    atomic_size_t used_bytes;
} ps_body_budget;

/* Raises one body's share, `held_bytes`, to `bytes`. */
ps_status ps_body_reserve(ps_body_budget *budget, size_t bytes, size_t *held_bytes,
                          ps_fault *fault);
void ps_body_release(ps_body_budget *budget, size_t held_bytes);

/* Reserves what the object will take before it makes it. */
ps_status ps_body_parse(const char *text, size_t size, ps_body_budget *budget, size_t *held_bytes,
                        json_object **object, ps_fault *fault);

#endif
