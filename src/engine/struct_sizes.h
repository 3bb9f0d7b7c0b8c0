/* The structs of penstock.h that grow, as a program built with another version of it sees them:
 * the same fields in the same places, but fewer or more of them. */
#ifndef PS_ENGINE_STRUCT_SIZES_H
#define PS_ENGINE_STRUCT_SIZES_H

#include "base/error.h"

/* Refuses a size above the library's, and one that would cut a field in two. */
ps_status ps_struct_check(const char *name, size_t given_size, size_t own_size, ps_error *error);
#define PS_STRUCT_CHECK(type, given_size, error)                                                   \
    ps_struct_check(#type, given_size, sizeof(type), error)

/* Checks both sizes and copies the fields that `given` has. The others of `own` stay as they are.
 */
ps_status ps_struct_take_request(const void *given, size_t request_size, size_t sampling_size,
                                 ps_request *own, ps_error *error);
/* Fills in a request of any size, with zeros for fields that the library lacks. */
void ps_struct_give_request(const ps_request *own, void *given, size_t request_size,
                            size_t sampling_size);

/* Cuts each item to a size that is checked, and closes the gaps. */
void ps_struct_shrink_array(void *items, size_t count, size_t own_size, size_t given_size);

#endif
