/* What an embedding model or a reranker does with a pooled row: a few small float32 layers, which
 * run on the host. It also holds what the checkpoint says about its inputs. */
#ifndef PS_MODELS_READOUT_H
#define PS_MODELS_READOUT_H

#include "plan/tensors.h"

enum { PS_MAX_READOUT_LAYERS = 16 };

typedef enum {
    PS_READOUT_IDENTITY,
    PS_READOUT_TANH,
    PS_READOUT_SIGMOID,
    PS_READOUT_RELU,
    PS_READOUT_GELU,
    PS_READOUT_NORMALISE, /* to a length of 1 */
} ps_readout_function;

/* function(weight . input + bias), or without a weight function(input). */
typedef struct {
    int32_t rows, columns;
    float *weight, *bias; /* [rows, columns] and [rows] */
    ps_readout_function function;
} ps_readout_layer;

/* Immutable once its model is open. */
typedef struct ps_readout {
    bool ranks;    /* its one result is a score */
    int32_t width; /* of a pooled row */
    int32_t size;  /* of its result, which is the start of the last layer's */
    int32_t widest;
    int32_t n_layers;
    ps_readout_layer layers[PS_MAX_READOUT_LAYERS];

    json_object *prompts;       /* texts to put before an input, by name; or NULL */
    const char *default_prompt; /* one of their names, or NULL */
    bool skips_prompts;         /* it pools only the rows after a prompt */
    bool lowers_case;           /* before the tokenizer does anything */
    /* Of a decoder that ranks by answering a question: what comes before the query, before the
     * document and after it. Else NULL. */
    char *question[3];
} ps_readout;

/* One without layers, or NULL without memory. */
ps_readout *ps_readout_create(int32_t width);
void ps_readout_destroy(ps_readout *readout);

/* These add a layer. Errors are sticky, in the config's `error`. */
void ps_readout_add_function(ps_readout *readout, const ps_config *config,
                             ps_readout_function function);
/* Reads MODULE.weight, and MODULE.bias if it `has_bias`. */
void ps_readout_add_dense(ps_readout *readout, ps_tensor_source *source, const char *module,
                          int32_t rows, bool has_bias, ps_readout_function function);
/* After a layer of two rows: the first minus the second. */
void ps_readout_add_difference(ps_readout *readout, const ps_config *config);
/* The function that `key` names as a class of torch's. */
ps_readout_function ps_readout_read_function(const ps_config *config, const char *key,
                                             ps_readout_function fallback);

/* `pooled` is [width], `scratch` [2, widest] and `result` [size]. */
void ps_readout_apply(const ps_readout *readout, const float *pooled, float *scratch,
                      float *result);
/* Copies the first `size` numbers of a result, and may scale them to a length of 1. */
void ps_readout_copy(const float *result, int32_t size, bool normalises, float *copy);

#endif
