/* Typed, range-checked readers of a config.json.
 *
 * Errors are sticky: the first one stays in `error`, and a reader that fails returns a value within
 * its range. A caller reads all that it needs and checks once. A null counts as an absent key. */
#ifndef PS_FORMAT_CONFIG_H
#define PS_FORMAT_CONFIG_H

#include "base/json.h"
#include "format/weight.h"

/* In place of a default: the key must be there. */
enum { PS_REQUIRED = -1 };

typedef struct {
    const char *key;
    double value;
} ps_config_default;

/* A view of one object of the file. It borrows everything. */
typedef struct {
    json_object *object; /* NULL reads as an empty object */
    const char *path;
    const char *name; /* the object's key, or NULL for the whole file */
    ps_error *error;  /* its code is PS_OK until something fails */
    /* NULL, or numbers for absent keys, which beat a reader's fallback. A NULL key ends them. */
    const ps_config_default *defaults;
} ps_config;

bool ps_config_has(const ps_config *config, const char *key);
ps_config ps_config_child(const ps_config *config, const char *key);

int32_t ps_config_integer(const ps_config *config, const char *key, int32_t fallback, int32_t min,
                          int32_t max);
double ps_config_real(const ps_config *config, const char *key, double fallback, double min,
                      double max);
/* A list of exactly `count` numbers. */
void ps_config_reals(const ps_config *config, const char *key, double min, double max,
                     int32_t count, float *values);
bool ps_config_flag(const ps_config *config, const char *key, bool fallback);
/* A NULL `fallback` makes the key required. */
const char *ps_config_text(const ps_config *config, const char *key, const char *fallback);

/* Fails with "PATH: KEY is VALUE, but REASON". */
void ps_config_fail(const ps_config *config, ps_status code, const char *key, const char *reason,
                    ...) PS_PRINTF(4);
/* Fails, saying that the key's value isn't implemented. */
void ps_config_refuse(const ps_config *config, const char *key);

/* Refuses every kind of quantisation but MLX's affine one, MXFP4 and block FP8. */
void ps_config_check_quantization(const ps_config *config);
/* The format that the config gives a module; 0 bits when it announces none. The type of an affine
 * one is left to its tensors. */
ps_weight_format ps_config_quantization(const ps_config *config, const char *module);
/* The blocks of an FP8 checkpoint; 0 rows when the config announces none. */
ps_block_shape ps_config_fp8_blocks(const ps_config *config);

#endif
