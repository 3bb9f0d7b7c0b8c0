/* Lines from standard input: with editing and history on a terminal, and plainly from elsewhere. */
#ifndef PS_CLI_LINE_READER_H
#define PS_CLI_LINE_READER_H

#include "base/memory.h"

typedef struct ps_line_reader ps_line_reader;

/* NULL without memory. */
ps_line_reader *ps_line_reader_create(void);
void ps_line_reader_destroy(ps_line_reader *reader);

/* Replaces `line` with the next one, without its ending. `*ended` is set when there is none. On a
 * terminal, a caught signal drops what was typed and gives an empty line. */
ps_status ps_line_reader_next(ps_line_reader *reader, ps_buffer *line, bool *ended,
                              ps_error *error);

#endif
