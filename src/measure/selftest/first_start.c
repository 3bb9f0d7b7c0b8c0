/* Whether a GPU may be used, and the file that remembers a pass. */
#include <inttypes.h>
#include <pthread.h>

#include "backends/sampling.h"
#include "format/hub/disk.h"
#include "measure/selftest/selftest.h"

enum { PASS_VERSION = 1 };

/* The starts of the identities of devices on which the whole test suite has passed. */
static const char *const VERIFIED[] = {"cuda (NVIDIA H100 80GB HBM3", "emulated GPU"};

/* This process's last verdict, since a command may open its device many times. */
static struct {
    pthread_mutex_t lock;
    uint64_t digest;
    ps_error error;
} latest = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool is_verified(const char *identity)
{
    for (size_t i = 0; i < PS_COUNT(VERIFIED); i++)
        if (!strncmp(identity, VERIFIED[i], strlen(VERIFIED[i])))
            return true;
    return false;
}

/* Takes in the text's end too, so that the texts of a pass stay apart. */
static uint64_t add_to_digest(uint64_t digest, const char *text)
{
    do
        digest = ps_sample_mix(digest + (unsigned char)*text);
    while (*text++);
    return digest;
}

static bool holds(const char *path, json_object *pass)
{
    ps_error ignored;
    json_object *stored = NULL;
    const bool is_same = ps_disk_file_size(path) > 0 &&
                         ps_json_read_file(path, &stored, &ignored) == PS_OK &&
                         json_object_equal(stored, pass);
    json_object_put(stored);
    return is_same;
}

static ps_status store(const char *path, json_object *pass, ps_error *error)
{
    if (ps_path_exists(path) && ps_disk_file_size(path) < 0)
        return PS_FAIL(error, PS_ERROR_FILE, "%s: not a regular file", path);
    PS_TRY(ps_disk_make_parents(path, error));
    return ps_file_replace(path, ps_json_text(pass), error);
}

/* Each pass has a file of its own, so machines and builds that share a home keep theirs. */
static ps_status look_up_or_run(const ps_settings *settings, const char *identity,
                                json_object *pass, ps_quick_checks_fn *run, ps_error *error)
{
    char name[64];
    snprintf(name, sizeof name, "penstock/selftest/%016" PRIx64 ".json", latest.digest);
    const ps_path in_cache =
        ps_path_join(settings->user_cache ? settings->user_cache : "~/.cache", name);
    ps_path path;
    ps_error file_error;
    const bool has_path =
        ps_path_expand_home(settings->user_home, in_cache.text, &path, &file_error) == PS_OK;
    if (has_path && holds(path.text, pass))
        return PS_OK;

    ps_log(settings, "checking %s, which no one has verified", identity);
    if (run(settings, identity, error) != PS_OK)
        return ps_error_prefix(error, "it failed the self-test (see 'penstock selftest')");
    if (!has_path || store(path.text, pass, &file_error) != PS_OK)
        ps_log(settings, "it passed, and will be checked again next time: %s", file_error.message);
    return PS_OK;
}

ps_status ps_selftest_vet(const ps_settings *settings, const char *identity,
                          ps_quick_checks_fn *run, ps_error *error)
{
    if (is_verified(identity))
        return PS_OK;
    ps_driver_version driver;
    PS_TRY(ps_backend_gpu_checks()->driver(settings, &driver, error));
    char build[17];
    ps_system_build_id(build);
    json_object *pass = json_object_new_object();
    if (!pass)
        return PS_FAIL_MEMORY(error);
    ps_json_set_integer(pass, "version", PASS_VERSION);
    ps_json_set_string(pass, "device", identity);
    ps_json_set_string(pass, "driver", driver.text);
    ps_json_set_string(pass, "build", build);

    /* Not of the JSON, which may lack any of these when memory is short. */
    const uint64_t digest =
        add_to_digest(add_to_digest(add_to_digest(PASS_VERSION, identity), driver.text), build);
    pthread_mutex_lock(&latest.lock);
    if (digest != latest.digest) {
        latest.digest = digest;
        latest.error.code = look_up_or_run(settings, identity, pass, run, &latest.error);
    }
    *error = latest.error;
    if (error->code == PS_ERROR_MEMORY) /* which may pass */
        latest.digest = 0;
    pthread_mutex_unlock(&latest.lock);
    json_object_put(pass);
    return error->code;
}
