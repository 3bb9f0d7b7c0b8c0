/* A profile's folder: writing its files, and reading the two that are versioned. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json_edit.h"
#include "format/hub/disk.h"
#include "measure/profile/profile.h"
#include "text/tokenizer/unicode.h"

static const char RUN_FILE[] = "run.json", SUMMARY_FILE[] = "summary.json";

/* ---- Writing ---- */

json_object *ps_profile_describe(const ps_plain_run *plain)
{
    json_object *object = json_object_new_object();
    ps_json_set_integer(object, "version", PS_PROFILE_VERSION);
    ps_json_set_string(object, "model", plain->model);
    ps_json_set_string(object, "device", plain->device);
    ps_json_set_string(object, "unfused", plain->unfused);
    ps_json_set_integer(object, "batch", plain->batch);
    ps_json_set_integer(object, "depth", plain->depth);
    ps_json_set_real(object, "plain_ms_per_token", plain->token_seconds * 1e3);
    ps_json_set_real(object, "plain_spread", plain->spread);
    ps_json_set_real(object, "bandwidth_gb_per_second", plain->bandwidth / 1e9);
    ps_verdict_to_json(&plain->idle, object);
    return object;
}

static json_object *plain_run_json(const void *source)
{
    const ps_plain_run *plain = source;
    json_object *object = ps_profile_describe(plain);
    json_object *window = ps_json_set_object(object, "window");
    ps_json_set_integer(window, "steps", plain->n_steps);
    ps_json_set_integer(window, "trailing_steps", plain->n_trailing_steps);
    json_object *roles = ps_json_set_object(object, "roles");
    for (int32_t i = PS_FIRST_PLAN_ROLE; i < plain->n_roles; i++) {
        json_object *role = ps_json_set_object(roles, plain->roles[i].name);
        ps_json_set_string(role, "unit", ps_unit_names[plain->roles[i].unit]);
        ps_json_set_integer(role, "bytes_per_step", llround(plain->roles[i].step_bytes));
    }
    json_object *step = json_object_new_array();
    for (int32_t i = 0; i < plain->n_dispatches; i++)
        ps_json_add(step, NULL,
                    json_object_new_string(plain->roles[plain->dispatch_roles[i]].name));
    ps_json_add(object, "step", step);
    return object;
}

ps_status ps_profile_prepare_folder(const char *folder, ps_error *error)
{
    PS_TRY(ps_disk_make_parents(ps_path_join(folder, RUN_FILE).text, error));
    if (access(ps_path_join(folder, ".").text, W_OK) != 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: %s", folder, strerror(errno));
    return PS_OK;
}

/* Frees the text. */
static ps_status store_text(const char *folder, const char *name, ps_buffer *text, ps_error *error)
{
    ps_buffer_append_text(text, "\n");
    const ps_status status =
        text->failed ? PS_FAIL_MEMORY(error)
                     : ps_file_replace(ps_path_join(folder, name).text, text->data, error);
    ps_buffer_free(text);
    return status;
}

ps_status ps_profile_store(const char *folder, const ps_profile *profile, json_object *summary,
                           ps_error *error)
{
    ps_buffer text = {0};
    json_object *plain = ps_json_build(plain_run_json, &profile->plain);
    ps_json_append(&text, plain);
    json_object_put(plain);
    PS_TRY(store_text(folder, RUN_FILE, &text, error));
    if (!summary)
        return PS_OK;
    ps_json_append(&text, summary);
    PS_TRY(store_text(folder, SUMMARY_FILE, &text, error));
    ps_profile_write_page(profile, summary, &text);
    PS_TRY(store_text(folder, "profile.html", &text, error));
    ps_profile_write_perfetto(profile, &text);
    return store_text(folder, "trace.json", &text, error);
}

/* ---- Reading ---- */

static ps_status read_versioned(const char *path, json_object **object, ps_error *error)
{
    PS_TRY(ps_json_read_file(path, object, error));
    json_object *version = ps_json_get(*object, "version");
    if (json_object_is_type(version, json_type_int) &&
        json_object_get_int64(version) == PS_PROFILE_VERSION)
        return PS_OK;
    ps_error_set(error, PS_ERROR_FORMAT, "%s: its version is %.40s, and this Penstock reads %d",
                 path, version ? ps_json_text(version) : "missing", PS_PROFILE_VERSION);
    json_object_put(*object);
    *object = NULL;
    return PS_ERROR_FORMAT;
}

static ps_path file_at(const char *path, const char *name)
{
    ps_path file = ps_path_join(path, name);
    if (!ps_path_is_folder(path))
        snprintf(file.text, sizeof file.text, "%s", path);
    return file;
}

ps_status ps_profile_read_summary(const char *path, json_object **summary, ps_error *error)
{
    const ps_path file = file_at(path, SUMMARY_FILE);
    PS_TRY(read_versioned(file.text, summary, error));
    if (json_object_is_type(ps_json_get(*summary, "units"), json_type_object))
        return PS_OK;
    json_object_put(*summary);
    *summary = NULL;
    return PS_FAIL(error, PS_ERROR_FORMAT, "%s: it has no units, so it is no profile's summary",
                   file.text);
}

/* Keeps the first error. */
static double read_number(const json_object *object, const char *key, double least, double most,
                          ps_error *error)
{
    const double value = ps_json_get_real(object, key);
    if (value >= least && value <= most)
        return value;
    if (error->code == PS_OK)
        ps_error_set(error, PS_ERROR_FORMAT, "%s must be a number from %g to %g", key, least, most);
    return least;
}

static void read_text(const json_object *object, const char *key, char *text, size_t size)
{
    const char *value = ps_json_get_string(object, key);
    ps_utf8_copy_line(text, size, value ? value : "");
}

static ps_status read_role(const char *name, const json_object *object, ps_plain_run *plain,
                           ps_error *error)
{
    if (plain->n_roles == PS_MAX_ROLES)
        return PS_FAIL(error, PS_ERROR_FORMAT, "there are over %d", PS_MAX_ROLES);
    ps_role role = {.step_bytes = read_number(object, "bytes_per_step", 0, 1e18, error)};
    if (strlen(name) >= sizeof role.name || ps_profile_find_role(plain, name) != PS_NONE ||
        name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")] != '\0')
        return PS_FAIL(error, PS_ERROR_FORMAT, "a name must be short, new, and of a-z, 0-9 and _");
    snprintf(role.name, sizeof role.name, "%s", name);
    const char *unit = ps_json_get_string(object, "unit");
    while (role.unit < PS_N_UNITS && (!unit || strcmp(unit, ps_unit_names[role.unit]) != 0))
        role.unit++;
    if (role.unit == PS_N_UNITS)
        return PS_FAIL(error, PS_ERROR_FORMAT, "its unit is unknown");
    plain->roles[plain->n_roles++] = role;
    return error->code;
}

static ps_status read_roles(const json_object *object, ps_plain_run *plain, ps_error *error)
{
    json_object *roles = ps_json_get(object, "roles"), *step = ps_json_get(object, "step");
    const size_t count = ps_json_length(step);
    if (!json_object_is_type(roles, json_type_object) || count == 0 ||
        count > PS_TRACE_MAX_DISPATCHES)
        return PS_FAIL(error, PS_ERROR_FORMAT, "it lacks the roles or the step of a plain run");
    ps_profile_start_roles(plain);
    json_object_object_foreach(roles, name, role)
    {
        if (read_role(name, role, plain, error) != PS_OK)
            return ps_error_prefix(error, "roles: %.60s", name);
    }
    plain->n_dispatches = (int32_t)count;
    plain->dispatch_roles = calloc(count, sizeof *plain->dispatch_roles);
    if (!plain->dispatch_roles)
        return PS_FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        plain->dispatch_roles[i] =
            ps_profile_find_role(plain, json_object_get_string(json_object_array_get_idx(step, i)));
        if (plain->dispatch_roles[i] < PS_FIRST_PLAN_ROLE)
            return PS_FAIL(error, PS_ERROR_FORMAT, "step[%zu] is none of the roles", i);
    }
    return PS_OK;
}

static ps_status read_plain_run(const json_object *object, ps_plain_run *plain, ps_error *error)
{
    enum { LARGE = 1 << 24 };
    const json_object *window = ps_json_get(object, "window");
    error->code = PS_OK;
    PS_TRY(read_roles(object, plain, error));
    read_text(object, "model", plain->model, sizeof plain->model);
    read_text(object, "device", plain->device, sizeof plain->device);
    read_text(object, "unfused", plain->unfused, sizeof plain->unfused);
    plain->batch = (int32_t)read_number(object, "batch", 1, LARGE, error);
    plain->depth = (int32_t)read_number(object, "depth", 0, LARGE, error);
    plain->n_steps = (int32_t)read_number(window, "steps", 1, LARGE, error);
    plain->n_trailing_steps = (int32_t)read_number(window, "trailing_steps", 0, LARGE, error);
    plain->token_seconds = read_number(object, "plain_ms_per_token", 1e-6, 1e9, error) / 1e3;
    plain->spread = read_number(object, "plain_spread", 0, 1e9, error);
    plain->bandwidth = read_number(object, "bandwidth_gb_per_second", 1e-6, 1e9, error) * 1e9;
    plain->idle = ps_verdict_from_json(object);
    return error->code;
}

ps_status ps_profile_read_plain_run(const char *path, ps_plain_run *plain, ps_error *error)
{
    const ps_path file = file_at(path, RUN_FILE);
    json_object *object;
    PS_TRY(read_versioned(file.text, &object, error));
    const ps_status status = read_plain_run(object, plain, error);
    json_object_put(object);
    return status == PS_OK ? PS_OK : ps_error_prefix(error, "%s", file.text);
}
