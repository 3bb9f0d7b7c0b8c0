#include "engine/struct_sizes.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"

/* A request is two parts that each grow at their end: its sampling, and then the rest. */
static_assert(offsetof(ps_request, sampling) == 0, "a request starts with its sampling");
enum { REST_BYTES = sizeof(ps_request) - sizeof(ps_sampling) };

ps_status ps_struct_check(const char *name, size_t given_size, size_t own_size, ps_error *error)
{
    if (given_size > own_size)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "the program's %s is %zu bytes larger than the library's: it was built with "
                       "a newer penstock.h, and needs a newer libpenstock",
                       name, given_size - own_size);
    if (given_size == 0 || given_size % sizeof(void *) != 0)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the size given for %s is not that of any penstock.h", name);
    return PS_OK;
}

static size_t rest_of(size_t request_size, size_t sampling_size)
{
    return request_size - PS_MIN(sampling_size, request_size);
}

ps_status ps_struct_take_request(const void *given, size_t request_size, size_t sampling_size,
                                 ps_request *own, ps_error *error)
{
    const size_t rest_size = rest_of(request_size, sampling_size);
    PS_TRY(PS_STRUCT_CHECK(ps_sampling, sampling_size, error));
    PS_TRY(ps_struct_check("ps_request", rest_size, REST_BYTES, error));
    memcpy(&own->sampling, given, sampling_size);
    memcpy((char *)own + sizeof(ps_sampling), (const char *)given + sampling_size, rest_size);
    return PS_OK;
}

void ps_struct_give_request(const ps_request *own, void *given, size_t request_size,
                            size_t sampling_size)
{
    const size_t rest_size = rest_of(request_size, sampling_size);
    const size_t rest_at = request_size - rest_size;
    memset(given, 0, request_size);
    memcpy(given, &own->sampling, PS_MIN(rest_at, sizeof(ps_sampling)));
    memcpy((char *)given + rest_at, (const char *)own + sizeof(ps_sampling),
           PS_MIN(rest_size, (size_t)REST_BYTES));
}

void ps_struct_shrink_array(void *items, size_t count, size_t own_size, size_t given_size)
{
    char *bytes = items;
    for (size_t i = 1; given_size < own_size && i < count; i++)
        memmove(bytes + i * given_size, bytes + i * own_size, given_size);
}
