#include "format/hub/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json_edit.h"

int64_t ps_disk_file_size(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

FTS *ps_disk_open_walk(const char *folder)
{
    char *roots[] = {(char *)folder, NULL};
    return fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, by_name);
}

static int by_entry_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

/* Adds what is in the folder `path`, by the paths' ends from byte `start` on. False without memory.
 * Loading a model comes here, and glibc's fts_open may crash when memory runs out. */
static bool add_files(ps_path *path, size_t start, json_object *files)
{
    struct dirent **entries;
    const int count = scandir(path->text, &entries, NULL, by_entry_name);
    if (count < 0)
        return errno != ENOMEM;
    const size_t size = strlen(path->text), room = sizeof path->text - size;
    bool is_whole = true;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        struct stat status;
        const bool is_there = strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
                              (size_t)snprintf(path->text + size, room, "/%s", name) < room &&
                              lstat(path->text, &status) == 0;
        if (is_there && S_ISDIR(status.st_mode))
            is_whole &= add_files(path, start, files);
        else if (is_there && ps_disk_file_size(path->text) >= 0)
            is_whole &= ps_json_add_or_null(files, path->text + start, NULL);
        free(entries[i]);
    }
    free((void *)entries);
    return is_whole;
}

json_object *ps_disk_list_files(const char *folder)
{
    ps_path path = ps_path_join(folder, ".");
    json_object *files = json_object_new_object();
    if (add_files(&path, strlen(path.text) + 1, files))
        return files;
    json_object_put(files);
    return NULL;
}

ps_status ps_disk_make_parents(const char *path, ps_error *error)
{
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        ps_path parent;
        snprintf(parent.text, sizeof parent.text, "%.*s", (int)(slash - path), path);
        if (!ps_path_exists(parent.text) && mkdir(parent.text, 0777) != 0 && errno != EEXIST)
            return PS_FAIL_ERRNO(error, parent.text);
    }
    return PS_OK;
}

ps_status ps_disk_write(const char *path, const char *text, ps_error *error)
{
    PS_TRY(ps_disk_make_parents(path, error));
    FILE *stream = fopen(path, "we");
    if (!stream)
        return PS_FAIL_ERRNO(error, path);
    const bool written = fputs(text, stream) != EOF;
    return fclose(stream) == 0 && written ? PS_OK : PS_FAIL_ERRNO(error, path);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

ps_status ps_disk_remove_tree(const char *path, ps_error *error)
{
    enum { OPEN_FOLDERS = 8 };
    if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0)
        return PS_FAIL_ERRNO(error, path);
    return PS_OK;
}

static bool wait_for_lock(const ps_settings *settings, const char *path, int file)
{
    if (flock(file, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return false;
    ps_log(settings, "waiting for another download, which holds %s", path);
    return flock(file, LOCK_EX) == 0;
}

ps_status ps_disk_lock(const ps_settings *settings, const char *path, int *file, ps_error *error)
{
    PS_TRY(ps_disk_make_parents(path, error));
    for (;;) {
        *file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
        if (*file < 0)
            return PS_FAIL_ERRNO(error, path);
        struct stat status;
        if (!wait_for_lock(settings, path, *file) || fstat(*file, &status) != 0)
            break;
        /* Some versions of Python's filelock delete the file as they release it. */
        if (status.st_nlink > 0)
            return PS_OK;
        close(*file);
    }
    const ps_status failure = PS_FAIL_ERRNO(error, path);
    close(*file);
    return failure;
}
