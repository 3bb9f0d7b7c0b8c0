#include "format/config.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void ps_config_fail(const ps_config *config, ps_status code, const char *key, const char *reason,
                    ...)
{
    if (config->error->code != PS_OK)
        return;
    char text[384];
    va_list arguments;
    va_start(arguments, reason);
    vsnprintf(text, sizeof text, reason, arguments);
    va_end(arguments);
    json_object *value = ps_json_get(config->object, key);
    ps_error_set(config->error, code, "%s: %s%s%s is %.100s, but %s", config->path,
                 config->name ? config->name : "", config->name ? "." : "", key,
                 value ? ps_json_text(value) : "missing", text);
}

void ps_config_refuse(const ps_config *config, const char *key)
{
    ps_config_fail(config, PS_ERROR_UNSUPPORTED, key, "that is not implemented");
}

bool ps_config_has(const ps_config *config, const char *key)
{
    return ps_json_get(config->object, key) != NULL;
}

/* NULL when the key is absent or holds another type, which is an error. */
static json_object *typed_member(const ps_config *config, const char *key, json_type type,
                                 const char *expected)
{
    json_object *value = ps_json_get(config->object, key);
    if (!value || json_object_is_type(value, type))
        return value;
    ps_config_fail(config, PS_ERROR_FORMAT, key, "must be %s", expected);
    return NULL;
}

ps_config ps_config_child(const ps_config *config, const char *key)
{
    json_object *object = typed_member(config, key, json_type_object, "an object");
    return (ps_config){object, config->path, key, config->error, NULL};
}

static double number_or_nan(json_object *value)
{
    const bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return is_number ? json_object_get_double(value) : NAN;
}

static double number_at(const ps_config *config, const char *key, double fallback)
{
    json_object *value = ps_json_get(config->object, key);
    if (value)
        return number_or_nan(value);
    for (const ps_config_default *entry = config->defaults; entry && entry->key; entry++)
        if (strcmp(entry->key, key) == 0)
            return entry->value;
    return fallback;
}

int32_t ps_config_integer(const ps_config *config, const char *key, int32_t fallback, int32_t min,
                          int32_t max)
{
    const double number = number_at(config, key, fallback);
    if (number >= min && number <= max && number == floor(number))
        return (int32_t)number;
    ps_config_fail(config, PS_ERROR_FORMAT, key, "must be an integer from %d to %d", min, max);
    return min;
}

double ps_config_real(const ps_config *config, const char *key, double fallback, double min,
                      double max)
{
    const double number = number_at(config, key, fallback);
    if (number >= min && number <= max)
        return number;
    ps_config_fail(config, PS_ERROR_FORMAT, key, "must be a number from %g to %g", min, max);
    return min;
}

void ps_config_reals(const ps_config *config, const char *key, double min, double max,
                     int32_t count, float *values)
{
    json_object *list = ps_json_get(config->object, key);
    bool valid = ps_json_length(list) == (size_t)count;
    for (int32_t i = 0; i < count; i++) {
        const double number = valid ? number_or_nan(json_object_array_get_idx(list, i)) : NAN;
        valid = number >= min && number <= max;
        values[i] = (float)(valid ? number : min);
    }
    if (!valid)
        ps_config_fail(config, PS_ERROR_FORMAT, key, "must list %d numbers from %g to %g", count,
                       min, max);
}

bool ps_config_flag(const ps_config *config, const char *key, bool fallback)
{
    json_object *value = typed_member(config, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

const char *ps_config_text(const ps_config *config, const char *key, const char *fallback)
{
    const char *text = ps_json_get_string(config->object, key);
    if (text || (fallback && !ps_config_has(config, key)))
        return text ? text : fallback;
    ps_config_fail(config, PS_ERROR_FORMAT, key, "must be a string");
    return "";
}

/* MLX writes its settings twice. Other tools write only the second key, and name their method. */
static ps_config quantization_object(const ps_config *config)
{
    return ps_config_child(config, ps_config_has(config, "quantization") ? "quantization"
                                                                         : "quantization_config");
}

static const ps_weight_format MLX_DEFAULT = {.bits = 4, .group_size = 64};
static const ps_weight_format MXFP4 = {4, 32, PS_BF16, PS_LEVELS_E2M1, false};

static bool has_method(const ps_config *settings, const char *method)
{
    return strcmp(ps_config_text(settings, "quant_method", ""), method) == 0;
}

/* Without a "mode" it is affine, even as an override in a model that isn't. */
static ps_weight_format read_format(const ps_config *settings, ps_weight_format fallback)
{
    const char *mode = ps_config_text(settings, "mode", "affine");
    const bool is_mxfp4 = strcmp(mode, "mxfp4") == 0 || has_method(settings, "mxfp4");
    if (!is_mxfp4 && strcmp(mode, "affine") != 0)
        ps_config_refuse(settings, "mode");
    fallback = is_mxfp4 ? MXFP4 : fallback;
    const int32_t bits = ps_config_integer(settings, "bits", fallback.bits, 1, 64);
    const int32_t group_size =
        ps_config_integer(settings, "group_size", fallback.group_size, 1, INT32_MAX);
    if (is_mxfp4 ? bits != MXFP4.bits : !ps_weight_bits_are_valid(bits))
        ps_config_refuse(settings, "bits");
    if (is_mxfp4 ? group_size != MXFP4.group_size : !ps_weight_group_is_valid(group_size))
        ps_config_refuse(settings, "group_size");
    return is_mxfp4 ? MXFP4 : (ps_weight_format){.bits = bits, .group_size = group_size};
}

/* Activations keep their precision, so "scale_fmt" changes nothing here. */
ps_block_shape ps_config_fp8_blocks(const ps_config *config)
{
    const ps_config settings = quantization_object(config);
    if (!has_method(&settings, "fp8"))
        return (ps_block_shape){0};
    if (strcmp(ps_config_text(&settings, "fmt", "e4m3"), "e4m3") != 0)
        ps_config_refuse(&settings, "fmt");
    if (!ps_config_has(&settings, "weight_block_size"))
        ps_config_fail(&settings, PS_ERROR_UNSUPPORTED, "weight_block_size",
                       "\"fp8\" is only implemented with a scale for each block");
    if (strcmp(ps_config_text(&settings, "activation_scheme", "dynamic"), "dynamic") != 0)
        ps_config_refuse(&settings, "activation_scheme");
    float sizes[2];
    ps_config_reals(&settings, "weight_block_size", 1, 1 << 16, 2, sizes);
    if (sizes[0] != floorf(sizes[0]) || sizes[1] != floorf(sizes[1]))
        ps_config_fail(&settings, PS_ERROR_FORMAT, "weight_block_size", "must list integers");
    return (ps_block_shape){(int32_t)sizes[0], (int32_t)sizes[1]};
}

void ps_config_check_quantization(const ps_config *config)
{
    const ps_config settings = quantization_object(config);
    if (ps_config_fp8_blocks(config).rows)
        return;
    if (ps_config_has(&settings, "quant_method") && !has_method(&settings, "mxfp4"))
        ps_config_refuse(&settings, "quant_method");
    if (ps_config_has(&settings, "load_in_4bit") || ps_config_has(&settings, "load_in_8bit"))
        ps_config_fail(config, PS_ERROR_UNSUPPORTED, settings.name,
                       "bitsandbytes is not implemented");
    read_format(&settings, MLX_DEFAULT);
}

ps_weight_format ps_config_quantization(const ps_config *config, const char *module)
{
    const ps_config settings = quantization_object(config);
    if (!settings.object || has_method(&settings, "fp8"))
        return (ps_weight_format){0};
    const ps_weight_format format = read_format(&settings, MLX_DEFAULT);
    if (!json_object_is_type(ps_json_get(settings.object, module), json_type_object))
        return format;
    const ps_config override = ps_config_child(&settings, module);
    return read_format(&override, format);
}
