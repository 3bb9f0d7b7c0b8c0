#include "format/hub/cache.h"

#include <inttypes.h>
#include <unistd.h>

#include "base/system.h"
#include "format/hub/disk.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

ps_size_words ps_hub_size_words(uint64_t bytes)
{
    static const char *const units[] = {"kB", "MB", "GB", "TB", "PB", "EB"};
    double size = (double)bytes / 1000;
    size_t unit = 0;
    for (; size >= 999.95; unit++)
        size /= 1000;
    ps_size_words words;
    snprintf(words.text, sizeof words.text, "%.1f %s", size, units[unit]);
    return words;
}

/* The path that a setting has `chosen`, or else HF_HOME/NAME. */
static ps_status path_in_hub_home(const ps_settings *settings, const char *chosen, const char *name,
                                  ps_path *path, ps_error *error)
{
    if (chosen)
        return ps_path_expand_home(settings->user_home, chosen, path, error);
    const ps_path usual =
        ps_path_join(settings->user_cache ? settings->user_cache : "~/.cache", "huggingface");
    const char *hub_home = settings->hub_home ? settings->hub_home : usual.text;
    return ps_path_expand_home(settings->user_home, ps_path_join(hub_home, name).text, path, error);
}

ps_status ps_hub_cache_folder(const ps_settings *settings, ps_path *folder, ps_error *error)
{
    return path_in_hub_home(settings, settings->hub_cache, "hub", folder, error);
}

ps_status ps_hub_token_path(const ps_settings *settings, ps_path *path, ps_error *error)
{
    return path_in_hub_home(settings, settings->hub_token_path, "token", path, error);
}

int ps_hub_count_safe_parts(const char *text)
{
    for (int count = 1;; count++) {
        const size_t size = strspn(text, NAME_CHARACTERS);
        if (size == 0 || text[0] == '.' || (text[size] && text[size] != '/'))
            return 0;
        if (!text[size])
            return count;
        text += size + 1;
    }
}

/* Moves a :QUANT, before or after any @REVISION, out of `text`. */
static bool take_quant(char *text, ps_hub_repository *repository)
{
    char *colon = strchr(text, ':');
    repository->quant[0] = '\0';
    if (!colon)
        return true;
    const size_t size = strcspn(colon + 1, "@");
    if (size == 0 || size >= sizeof repository->quant)
        return false;
    snprintf(repository->quant, sizeof repository->quant, "%.*s", (int)size, colon + 1);
    memmove(colon, colon + 1 + size, strlen(colon + 1 + size) + 1);
    return true;
}

/* Fills in the name, the quant and the revision. */
static bool parse_name(const char *whole, ps_hub_repository *repository)
{
    char text[sizeof repository->name + sizeof repository->quant + sizeof repository->revision];
    if (snprintf(text, sizeof text, "%s", whole) >= (int)sizeof text ||
        !take_quant(text, repository))
        return false;
    size_t size = strcspn(text, "@");
    repository->has_revision = text[size] == '@';
    const char *revision = repository->has_revision ? text + size + 1 : "main";
    size -= size > 0 && text[size - 1] == '/';
    if (size >= sizeof repository->name || strlen(revision) >= sizeof repository->revision)
        return false;
    snprintf(repository->name, sizeof repository->name, "%.*s", (int)size, text);
    snprintf(repository->revision, sizeof repository->revision, "%s", revision);
    /* "--" stands for the slash in the folder's name, so the hub allows it in no name. */
    return ps_hub_count_safe_parts(repository->name) == 2 &&
           ps_hub_count_safe_parts(revision) > 0 && !strstr(repository->name, "--") &&
           !strstr(repository->name, "-/") && !strstr(repository->name, "/-");
}

bool ps_hub_is_name(const char *text)
{
    ps_hub_repository repository;
    return parse_name(text, &repository);
}

bool ps_hub_is_hash(const char *text, size_t n_digits)
{
    return text && strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

ps_status ps_hub_locate(const ps_settings *settings, const char *text,
                        ps_hub_repository *repository, ps_error *error)
{
    if (!parse_name(text, repository))
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "%.300s: not a hub name (OWNER/NAME, then any :QUANT and @REVISION, each of "
                       "at most %zu bytes)",
                       text, sizeof repository->name - 1);
    PS_TRY(ps_hub_cache_folder(settings, &repository->cache, error));
    const int owner_size = (int)strcspn(repository->name, "/");
    char folder[2 * sizeof repository->name + sizeof PS_HUB_REPOSITORY_PREFIX];
    snprintf(folder, sizeof folder, PS_HUB_REPOSITORY_PREFIX "%.*s--%s", owner_size,
             repository->name, repository->name + owner_size + 1);
    repository->folder = ps_path_join(repository->cache.text, folder);
    repository->locks = ps_path_join(ps_path_join(repository->cache.text, ".locks").text, folder);
    return PS_OK;
}

ps_path ps_hub_path(const ps_hub_repository *repository, const char *area, const char *name)
{
    return ps_path_join(ps_path_join(repository->folder.text, area).text, name);
}

ps_status ps_hub_read_ref(const ps_hub_repository *repository, const char *revision,
                          ps_hub_commit *commit, ps_error *error)
{
    ps_buffer ref = {0};
    ps_error fault = {0};
    const char *text = revision;
    if (!ps_hub_is_hash(revision, PS_HUB_SHA1_DIGITS)) {
        if (ps_file_read_text(ps_hub_path(repository, "refs", revision).text, &ref, &fault) ==
            PS_OK)
            ps_buffer_truncate(&ref, strcspn(ref.data, "\r\n"));
        text = ref.data;
    }
    snprintf(commit->text, sizeof commit->text, "%.40s",
             ps_hub_is_hash(text, PS_HUB_SHA1_DIGITS) ? text : "");
    ps_buffer_free(&ref);
    return fault.code == PS_ERROR_MEMORY ? PS_FAIL_MEMORY(error) : PS_OK;
}

ps_status ps_hub_write_ref(const ps_hub_repository *repository, const char *commit, ps_error *error)
{
    ps_hub_commit known;
    PS_TRY(ps_hub_read_ref(repository, repository->revision, &known, error));
    if (!strcmp(known.text, commit))
        return PS_OK;
    /* Written aside and renamed, so that a full disk leaves the old ref standing. */
    char name[32];
    snprintf(name, sizeof name, ".ref-%016" PRIx64, ps_system_random());
    const ps_path draft = ps_path_join(repository->folder.text, name);
    const ps_path ref = ps_hub_path(repository, "refs", repository->revision);
    PS_TRY(ps_disk_make_parents(ref.text, error));
    ps_status status = ps_disk_write(draft.text, commit, error);
    if (status == PS_OK && rename(draft.text, ref.text) != 0)
        status = PS_FAIL_ERRNO(error, ref.text);
    if (status != PS_OK)
        unlink(draft.text);
    return status;
}
