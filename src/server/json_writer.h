/* Writes JSON straight into a buffer, since a stream writes a frame for every token. A writer puts
 * in the commas itself, and a failed allocation is left in the buffer's `failed`.
 *
 * `key` names the member, and is NULL for an array's item or the outermost value. */
#ifndef PS_SERVER_JSON_WRITER_H
#define PS_SERVER_JSON_WRITER_H

#include "base/json.h"
#include "base/memory.h"

void ps_write_object(ps_buffer *out, const char *key);
void ps_write_object_end(ps_buffer *out);
void ps_write_array(ps_buffer *out, const char *key);
void ps_write_array_end(ps_buffer *out);

/* Bytes that aren't UTF-8 become U+FFFD. */
void ps_write_text(ps_buffer *out, const char *key, const char *text, size_t size);
/* NULL is null. */
void ps_write_string(ps_buffer *out, const char *key, const char *string);
void ps_write_integer(ps_buffer *out, const char *key, int64_t value);
/* With the digits that tell any two floats apart. What isn't finite is null. */
void ps_write_real(ps_buffer *out, const char *key, double value);
void ps_write_boolean(ps_buffer *out, const char *key, bool value);
/* `json` is a whole value, such as "[]" or "null". */
void ps_write_raw(ps_buffer *out, const char *key, const char *json);
/* Starts a member whose name is any text. Its value follows, with a NULL key. */
void ps_write_key(ps_buffer *out, const char *text, size_t size);

/* A frame of an event stream, with its object opened. A `type` gives it an "event:" line and is its
 * first member. */
void ps_write_frame(ps_buffer *out, const char *type);
void ps_write_frame_end(ps_buffer *out);

#endif
