/* Building ps_error values. Library code returns them; only the CLI prints or exits. */
#ifndef PS_BASE_ERROR_H
#define PS_BASE_ERROR_H

#include "penstock.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PS_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Control characters become spaces, so that a name from a file can't break the one line. */
void ps_error_set(ps_error *error, ps_status code, const char *format, ...) PS_PRINTF(3);
/* Puts "CONTEXT: " before the message and returns the error's code. */
ps_status ps_error_prefix(ps_error *error, const char *format, ...) PS_PRINTF(2);

/* Sets the error and yields `code`. A macro, so that static analysis sees the failing value. */
#define PS_FAIL(error, code, ...) (ps_error_set(error, code, __VA_ARGS__), code)
#define PS_FAIL_MEMORY(error) PS_FAIL(error, PS_ERROR_MEMORY, "out of memory")

/* Returns from the calling function when `call` fails. */
#define PS_TRY(call)                                                                               \
    do {                                                                                           \
        ps_status try_status = (call);                                                             \
        if (try_status != PS_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)

#ifdef __cplusplus
}
#endif

#endif
