"""Checks that a folder includes only those above it, that one file reads the environment, and that
one file has the calls that only Linux has."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "include",
    "src/base",
    "src/format",
    "src/text",
    "src/plan",
    "src/models",
    "src/backends",
    "src/cache",
    "src/engine",
    "src/measure",
    "src/server",
    "src/cli",
]
ENVIRONMENT_READER = Path("src/base/settings.c")
LINUX_FILE = Path("src/base/system_linux.c")
SUFFIXES = {".c", ".h", ".cpp", ".cu", ".cuh", ".inc"}

INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')
ENVIRONMENT = re.compile(r"(?<![a-zA-Z0-9])(?:getenv|environ)\b")
# What macOS lacks, or declares differently.
LINUX_CALLS = r"""
    accept4 clock_nanosleep close_range copy_file_range dup3 epoll_\w+ eventfd\w* execvpe fallocate
    fdatasync fopencookie get_nprocs getauxval getrandom gettid inotify_\w+ madvise mallinfo2?
    malloc_trim malloc_usable_size mallopt memfd_create mempcpy memrchr mremap pidfd_\w+ pipe2
    posix_fadvise posix_fallocate ppoll prctl pthread_\w+_np pthread_barrier_\w+
    pthread_condattr_setclock pthread_mutex_timedlock pthread_spin_\w+ qsort_r rawmemchr readahead
    reallocarray renameat2 sched_[gs]etaffinity sched_getcpu secure_getenv sem_init sem_timedwait
    sendfile signalfd sigtimedwait sigwaitinfo splice statx strchrnul strverscmp syscall sysinfo
    timerfd_\w+
""".split()
LINUX_NAMES = r"""
    CLOCK_BOOTTIME CLOCK_\w+_COARSE cpu_set_t FUTEX_\w+ MADV_\w+ MAP_HUGETLB MAP_POPULATE MAP_STACK
    MSG_MORE MSG_NOSIGNAL O_DIRECT O_NOATIME O_PATH O_TMPFILE POLLRDHUP program_invocation_\w+
    RUSAGE_THREAD SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK st_[acm]tim TCP_CORK TCP_KEEPIDLE
    TCP_QUICKACK TCP_USER_TIMEOUT
""".split()
LINUX_ONLY = re.compile(
    rf"(?<![\w.>])(?:{'|'.join(LINUX_CALLS)})(?=\s*\()|\b(?:{'|'.join(LINUX_NAMES)})\b"
    r'|(?<=")/(?:proc|sys|dev/(?:dri|kfd|nvidia\w*|shm))(?=[/"])'
    r"|<(?:linux/\w+|byteswap|endian|malloc|sys/(?:auxv|epoll|eventfd|prctl|sysinfo))\.h>"
)
STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'\\?.')|/\*.*?\*/|//[^\n]*""", re.DOTALL)


def linux_faults(source: Path, text: str) -> Iterator[str]:
    code = STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    for match in LINUX_ONLY.finditer(code):
        number = code.count("\n", 0, match.start()) + 1
        yield f"{source}:{number}: only {LINUX_FILE} may use {match[0]}"


def layer_of(path: Path) -> int | None:
    return next((i for i, layer in enumerate(LAYERS) if path.is_relative_to(layer)), None)


def included_layer(root: Path, source: Path, name: str) -> int | None:
    """The layer of the file that the compiler would find; None for a system header."""
    for folder in (source.parent, "include", "src"):
        header = (root / folder / name).resolve()
        if header.is_file() and header.is_relative_to(root):
            return layer_of(header.relative_to(root))
    return None


def faults_in(root: Path, source: Path) -> Iterator[str]:
    layer = layer_of(source)
    if layer is None:
        yield f"{source}: its folder is not in the list of layers"
        return
    text = (root / source).read_text(encoding="utf-8")
    if source != LINUX_FILE:
        yield from linux_faults(source, text)
    for number, line in enumerate(text.splitlines(), start=1):
        include = INCLUDE.match(line)
        target = included_layer(root, source, include[1]) if include else None
        if target is not None and target > layer:
            yield f"{source}:{number}: {LAYERS[layer]} may not include {LAYERS[target]}"
        if source != ENVIRONMENT_READER and ENVIRONMENT.search(line):
            yield f"{source}:{number}: only {ENVIRONMENT_READER} may read the environment"


def main(root: Path) -> int:
    paths = [*root.glob("include/**/*"), *root.glob("src/**/*")]
    sources = sorted(path.relative_to(root) for path in paths if path.suffix in SUFFIXES)
    faults = [fault for source in sources for fault in faults_in(root, source)]
    print("\n".join(faults) or f"{len(sources)} files keep to their layers")
    return 1 if faults or not sources else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
