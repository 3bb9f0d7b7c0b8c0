/* Which of a repository's GGUF files a QUANT stands for. Only their names say. */
#ifndef PS_FORMAT_HUB_QUANTS_H
#define PS_FORMAT_HUB_QUANTS_H

#include "base/file.h"
#include "base/json.h"

/* Each `files` is an object whose keys are paths within a repository or a folder. */

/* Whether a file is a model's GGUF file or its first part, and not a companion such as mmproj. */
bool ps_hub_is_gguf_model(const char *name);
/* The QUANT in a file's name, in capitals, or else the name. */
ps_path ps_hub_quant_of(const char *name);
/* Whether `quant` names the file in full: UD-Q4_K_XL does so, where Q4_K_XL also finds it. */
bool ps_hub_names_exactly(const char *quant, const char *name);
/* The first part of the file that `quant` stands for, or of the default one when it is empty.
 * The name is one of the keys. */
ps_status ps_hub_choose_gguf(json_object *files, const char *quant, const char **name,
                             ps_error *error);
/* The first of a file's parts that `files` lacks, or 0. */
int32_t ps_hub_missing_part(json_object *files, const char *name);
/* Adds to an object's keys a QUANT for each model of which `files` has every part. False without
 * memory. */
bool ps_hub_add_quants(json_object *files, json_object *quants);
/* Those QUANTs, between commas. */
ps_path ps_hub_quant_words(json_object *files);

#endif
