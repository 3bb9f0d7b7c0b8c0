/* The ids of replies and of tool calls. */
#ifndef PS_SERVER_RANDOM_ID_H
#define PS_SERVER_RANDOM_ID_H

#include <stddef.h>

/* Fills `size` bytes with letters and digits, and a zero last. They come from the system's entropy,
 * so that a request's seed never repeats an id. */
void ps_random_id(char *id, size_t size);

#endif
