#include "models/readout.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "plan/builder.h"

/* The largest published layer has an eighth of this. */
enum { MAX_LAYER_WEIGHTS = 1 << 26 };

ps_readout *ps_readout_create(int32_t width)
{
    ps_readout *readout = malloc(sizeof *readout);
    if (readout)
        *readout = (ps_readout){.width = width, .size = width, .widest = width};
    return readout;
}

void ps_readout_destroy(ps_readout *readout)
{
    if (!readout)
        return;
    for (int32_t i = 0; i < readout->n_layers; i++) {
        free(readout->layers[i].weight);
        free(readout->layers[i].bias);
    }
    json_object_put(readout->prompts);
    for (size_t i = 0; i < PS_COUNT(readout->question); i++)
        free(readout->question[i]);
    free(readout);
}

/* ---- Reading ---- */

/* NULL after an error. */
static ps_readout_layer *add_layer(ps_readout *readout, const ps_config *config, int32_t rows,
                                   ps_readout_function function)
{
    if (config->error->code == PS_OK && readout->n_layers == PS_MAX_READOUT_LAYERS)
        ps_error_set(config->error, PS_ERROR_UNSUPPORTED,
                     "%s: the model exceeds the limit of %d layers after its pooling", config->path,
                     PS_MAX_READOUT_LAYERS);
    if (config->error->code != PS_OK)
        return NULL;
    ps_readout_layer *layer = &readout->layers[readout->n_layers++];
    *layer = (ps_readout_layer){rows, readout->size, .function = function};
    readout->size = rows;
    readout->widest = PS_MAX(readout->widest, rows);
    return layer;
}

static bool allocate_weights(ps_readout_layer *layer, ps_error *error)
{
    layer->weight = calloc((size_t)layer->rows * layer->columns, sizeof *layer->weight);
    layer->bias = calloc(layer->rows, sizeof *layer->bias);
    if (!layer->weight || !layer->bias)
        (void)PS_FAIL_MEMORY(error);
    return layer->weight && layer->bias;
}

void ps_readout_add_function(ps_readout *readout, const ps_config *config,
                             ps_readout_function function)
{
    add_layer(readout, config, readout->size, function);
}

void ps_readout_add_dense(ps_readout *readout, ps_tensor_source *source, const char *module,
                          int32_t rows, bool has_bias, ps_readout_function function)
{
    ps_error *error = source->config->error;
    const int32_t columns = readout->size;
    const size_t n_weights = (size_t)rows * columns;
    if (error->code == PS_OK && n_weights > MAX_LAYER_WEIGHTS)
        ps_error_set(error, PS_ERROR_UNSUPPORTED, "%s: %s exceeds the limit of %d weights",
                     source->config->path, module, MAX_LAYER_WEIGHTS);
    const ps_weight_part part =
        ps_source_matrix(source, module, (ps_stored_shape){.rows = rows, .columns = columns});
    ps_readout_layer *layer = add_layer(readout, source->config, rows, function);
    if (!layer || !allocate_weights(layer, error))
        return;
    const ps_weight weight = ps_builder_stack(&part, 1, columns);
    if (!source->checkpoint || ps_checkpoint_has_values(source->checkpoint))
        ps_weight_read_floats(&weight, 0, rows, layer->weight, error);
    char bias[128];
    snprintf(bias, sizeof bias, "%s.bias", module);
    if (has_bias)
        ps_source_vector(source, bias, rows, (ps_random_range){0, 0.4f}, layer->bias);
}

void ps_readout_add_difference(ps_readout *readout, const ps_config *config)
{
    ps_readout_layer *layer = add_layer(readout, config, 1, PS_READOUT_IDENTITY);
    if (!layer || !allocate_weights(layer, config->error))
        return;
    layer->weight[0] = 1;
    layer->weight[1] = -1;
}

ps_readout_function ps_readout_read_function(const ps_config *config, const char *key,
                                             ps_readout_function fallback)
{
    static const char *const classes[] = {[PS_READOUT_IDENTITY] = ".Identity",
                                          [PS_READOUT_TANH] = ".Tanh",
                                          [PS_READOUT_SIGMOID] = ".Sigmoid",
                                          [PS_READOUT_RELU] = ".ReLU",
                                          [PS_READOUT_GELU] = ".GELU"};
    if (!ps_config_has(config, key))
        return fallback;
    const char *name = strrchr(ps_config_text(config, key, NULL), '.');
    for (size_t i = 0; name && i < PS_COUNT(classes); i++)
        if (strcmp(name, classes[i]) == 0)
            return (ps_readout_function)i;
    ps_config_refuse(config, key);
    return fallback;
}

/* ---- Running ---- */

/* Several sums at once, which the compiler keeps in vector registers. */
static float dot(const float *a, const float *b, int32_t size)
{
    enum { N_SUMS = 16 };
    float sums[N_SUMS] = {0}, total = 0;
    int32_t i = 0;
    for (; i + N_SUMS <= size; i += N_SUMS)
        for (int32_t lane = 0; lane < N_SUMS; lane++)
            sums[lane] += a[i + lane] * b[i + lane];
    for (; i < size; i++)
        total += a[i] * b[i];
    for (int32_t lane = 0; lane < N_SUMS; lane++)
        total += sums[lane];
    return total;
}

/* Zeros stay as they are. */
static void normalise(float *vector, int32_t size)
{
    double squares = 0;
    for (int32_t i = 0; i < size; i++)
        squares += (double)vector[i] * vector[i];
    const double scale = squares > 0 ? 1 / sqrt(squares) : 1;
    for (int32_t i = 0; i < size; i++)
        vector[i] = (float)(vector[i] * scale);
}

static float activate(ps_readout_function function, float value)
{
    switch (function) {
    case PS_READOUT_TANH:
        return tanhf(value);
    case PS_READOUT_SIGMOID:
        return 1 / (1 + expf(-value));
    case PS_READOUT_RELU:
        return value < 0 ? 0 : value;
    case PS_READOUT_GELU:
        return value * (1 + erff(value * (float)M_SQRT1_2)) / 2;
    default:
        return value;
    }
}

void ps_readout_apply(const ps_readout *readout, const float *pooled, float *scratch, float *result)
{
    const float *input = pooled;
    for (int32_t i = 0; i < readout->n_layers; i++) {
        const ps_readout_layer *layer = &readout->layers[i];
        float *output = scratch + (size_t)(i % 2) * readout->widest;
        for (int32_t row = 0; row < layer->rows; row++) {
            const size_t start = (size_t)row * layer->columns;
            const float value =
                layer->weight ? dot(layer->weight + start, input, layer->columns) + layer->bias[row]
                              : input[row];
            output[row] = activate(layer->function, value);
        }
        if (layer->function == PS_READOUT_NORMALISE)
            normalise(output, layer->rows);
        input = output;
    }
    memcpy(result, input, readout->size * sizeof *result);
}

void ps_readout_copy(const float *result, int32_t size, bool normalises, float *copy)
{
    memcpy(copy, result, size * sizeof *copy);
    if (normalises)
        normalise(copy, size);
}
