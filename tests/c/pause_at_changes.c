/* A library to preload. The program stops itself wherever it has changed a file or a folder, and in
 * the middle of each write, so that python/test_kills.py can kill it there or let it go on.
 *
 * With KILL_COPIES set, what it computes before its first mkdir is computed only once. From there a
 * copy of it is killed at the first point, another runs to its end, a third is killed at the second
 * point, and so on. The program stops after each copy, and ends when there is no further point. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static bool is_copy;
static int n_points_left; /* until a copy is killed; negative for never */

static void reach_point(void)
{
    if (!is_copy)
        raise(SIGSTOP);
    else if (n_points_left-- == 0)
        raise(SIGKILL);
}

/* Returns only in a copy. */
static void make_copies(void)
{
    for (int i = 0;; i++) {
        const bool is_doomed = i % 2 == 0;
        n_points_left = is_doomed ? i / 2 : -1;
        const pid_t copy = fork();
        is_copy = copy == 0;
        if (is_copy)
            return;
        int status;
        if (copy < 0 || waitpid(copy, &status, 0) != copy)
            _exit(1);
        const bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        if (is_doomed ? !was_killed : status != 0)
            _exit(status != 0);
        raise(SIGSTOP);
    }
}

static bool writes_a_file(int file)
{
    struct stat status;
    return fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
           (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static int pause_after(int result)
{
    if (result == 0)
        reach_point();
    return result;
}

#define PAUSE_AFTER(function, parameters, ...)                                                     \
    int function parameters                                                                        \
    {                                                                                              \
        return pause_after(REAL(function)(__VA_ARGS__));                                           \
    }

PAUSE_AFTER(rmdir, (const char *path), path)
PAUSE_AFTER(unlink, (const char *name), name)
PAUSE_AFTER(unlinkat, (int fd, const char *name, int flag), fd, name, flag)
PAUSE_AFTER(symlink, (const char *from, const char *to), from, to)
PAUSE_AFTER(fsync, (int fd), fd)
PAUSE_AFTER(rename, (const char *old, const char *new), old, new)

int mkdir(const char *path, mode_t mode)
{
    if (!is_copy && getenv("KILL_COPIES"))
        make_copies();
    return pause_after(REAL(mkdir)(path, mode));
}

/* Also before, when a file may just have been created. */
int renameat(int oldfd, const char *old, int newfd, const char *new)
{
    reach_point();
    return pause_after(REAL(renameat)(oldfd, old, newfd, new));
}

ssize_t write(int fd, const void *buf, size_t n)
{
    if (!writes_a_file(fd))
        return REAL(write)(fd, buf, n);
    const ssize_t half = REAL(write)(fd, buf, n / 2);
    reach_point();
    return half < 0 ? half : half + REAL(write)(fd, (const char *)buf + half, n - half);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    const ssize_t half = REAL(pwrite)(fd, buf, n / 2, offset);
    reach_point();
    return half < 0 ? half
                    : half + REAL(pwrite)(fd, (const char *)buf + half, n - half, offset + half);
}

/* A stream's own writes can't be replaced. Before these two, its file lacks what is buffered. */
static FILE *pause_before_flush(FILE *stream)
{
    if (stream && writes_a_file(fileno(stream)))
        reach_point();
    return stream;
}

int fflush(FILE *stream)
{
    return REAL(fflush)(pause_before_flush(stream));
}

int fclose(FILE *stream)
{
    return REAL(fclose)(pause_before_flush(stream));
}
