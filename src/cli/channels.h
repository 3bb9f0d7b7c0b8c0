/* Parts gpt-oss's reasoning from its answer. Only special tokens mark them, which the engine's text
 * leaves out, so this reads the reply's ids. */
#ifndef PS_CLI_CHANNELS_H
#define PS_CLI_CHANNELS_H

#include "text/dialect.h"

typedef struct ps_channel_reader ps_channel_reader;

/* For one reply to a user's turn. It is NULL for a model without channels. */
ps_status ps_channel_reader_create(const ps_engine *engine, ps_piece_fn *emit, void *user,
                                   ps_channel_reader **reader, ps_error *error);
void ps_channel_reader_destroy(ps_channel_reader *reader);
/* A token of -1 ends the reply. False without memory. */
bool ps_channel_reader_push(ps_channel_reader *reader, int32_t token);

#endif
