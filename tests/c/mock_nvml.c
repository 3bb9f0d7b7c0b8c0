/* A stand-in for NVML with one GPU, whose processes a test sets. */
#include <stdatomic.h>
#include <string.h>

enum { SUCCESS = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

static atomic_uint n_computing, n_drawing, n_looks;

void mock_set_processes(unsigned computing, unsigned drawing)
{
    n_computing = computing;
    n_drawing = drawing;
}

unsigned mock_count_looks(void)
{
    return n_looks;
}

int nvmlInit_v2(void)
{
    return SUCCESS;
}

int nvmlShutdown(void)
{
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **device)
{
    *device = &n_computing;
    return strcmp(address, "0000:1b:00.0") == 0 ? SUCCESS : NOT_FOUND;
}

static int list(unsigned n_processes, unsigned *count)
{
    const unsigned room = *count;
    *count = n_processes;
    return n_processes > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *processes)
{
    (void)device, (void)processes;
    n_looks++;
    return list(n_computing, count);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *device, unsigned *count, void *processes)
{
    (void)device, (void)processes;
    return list(n_drawing, count);
}
