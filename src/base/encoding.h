/* The encodings that editors and shells save text in. */
#ifndef PS_BASE_ENCODING_H
#define PS_BASE_ENCODING_H

#include "base/memory.h"

/* The size of the UTF-8 byte-order mark that a text starts with, or 0. */
size_t ps_encoding_mark_size(const char *text, size_t size);
/* Drops a byte-order mark, and turns what it marks as UTF-16 or UTF-32 into UTF-8. Other text stays
 * as it is, valid or not, unless it starts as UTF-16 without a mark does. Messages start with
 * `name`. */
ps_status ps_encoding_to_utf8(const char *name, ps_buffer *text, ps_error *error);

#endif
