/* A library to preload. The program stops itself wherever it has changed a file or a folder, and in
 * the middle of each write, so that python/test_kills.py can kill it there or let it go on. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static bool writes_a_file(int file)
{
    struct stat status;
    return fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
           (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static int pause_after(int result)
{
    if (result == 0)
        raise(SIGSTOP);
    return result;
}

#define PAUSE_AFTER(function, parameters, ...)                                                     \
    int function parameters                                                                        \
    {                                                                                              \
        return pause_after(REAL(function)(__VA_ARGS__));                                           \
    }

PAUSE_AFTER(mkdir, (const char *path, mode_t mode), path, mode)
PAUSE_AFTER(rmdir, (const char *path), path)
PAUSE_AFTER(unlink, (const char *name), name)
PAUSE_AFTER(unlinkat, (int fd, const char *name, int flag), fd, name, flag)
PAUSE_AFTER(symlink, (const char *from, const char *to), from, to)
PAUSE_AFTER(fsync, (int fd), fd)
PAUSE_AFTER(rename, (const char *old, const char *new), old, new)

/* Also before, when a file may just have been created. */
int renameat(int oldfd, const char *old, int newfd, const char *new)
{
    raise(SIGSTOP);
    return pause_after(REAL(renameat)(oldfd, old, newfd, new));
}

ssize_t write(int fd, const void *buf, size_t n)
{
    if (!writes_a_file(fd))
        return REAL(write)(fd, buf, n);
    const ssize_t half = REAL(write)(fd, buf, n / 2);
    raise(SIGSTOP);
    return half < 0 ? half : half + REAL(write)(fd, (const char *)buf + half, n - half);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    const ssize_t half = REAL(pwrite)(fd, buf, n / 2, offset);
    raise(SIGSTOP);
    return half < 0 ? half
                    : half + REAL(pwrite)(fd, (const char *)buf + half, n - half, offset + half);
}

/* A stream's own writes can't be replaced. Before these two, its file lacks what is buffered. */
static FILE *pause_before_flush(FILE *stream)
{
    if (stream && writes_a_file(fileno(stream)))
        raise(SIGSTOP);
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
