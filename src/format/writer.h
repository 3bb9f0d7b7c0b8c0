/* Writes a model folder that appears whole or not at all.
 *
 * Files are made in a hidden folder inside it, and moved out at the end, config.json last. What a
 * killed process left in either is cleared by the next writer. */
#ifndef PS_FORMAT_WRITER_H
#define PS_FORMAT_WRITER_H

#include "base/json.h"
#include "format/safetensors.h"

typedef struct ps_writer ps_writer;

/* Makes `folder`, or takes an empty one. The name is borrowed. */
ps_status ps_writer_create(const char *folder, ps_writer **writer, ps_error *error);
/* Unless the writer has committed, removes all that it made. */
void ps_writer_destroy(ps_writer *writer);

/* Starts model.safetensors and reserves its space. Each tensor has a name, a type of 2 or 4 bytes
 * and a shape; this sets its size and offset. */
ps_status ps_writer_declare(ps_writer *writer, ps_tensor *tensors, size_t count, ps_error *error);
ps_status ps_writer_write(ps_writer *writer, const ps_tensor *tensor, uint64_t first_byte,
                          const void *bytes, size_t size, ps_error *error);
/* Copies FOLDER/NAME, if it is there. */
ps_status ps_writer_copy(ps_writer *writer, const char *folder, const char *name, ps_error *error);
/* The same for a folder, with its files but not the folders in it. */
ps_status ps_writer_copy_folder(ps_writer *writer, const char *folder, const char *name,
                                ps_error *error);
ps_status ps_writer_commit(ps_writer *writer, json_object *config, ps_error *error);

#endif
