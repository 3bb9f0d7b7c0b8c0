#include "backends/gpu/nccl.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "backends/gpu/nccl_interface.h"
#include "base/system.h"
#include "plan/shard.h"

enum {
    OLDEST_VERSION = 20900, /* the first whose calls can be captured */
    NAP_MS = 5,
    CALL_NAPS = 1000 / NAP_MS,     /* after so many, a call that hasn't returned is stuck */
    CLOSING_NAPS = 10000 / NAP_MS, /* and so is the end of a communicator */
};

/* The back end's thread and the watcher share it, and the last to let go frees it: the library's
 * calls that make and end a communicator can block for good, so they are the watcher's. */
struct ps_nccl {
    ps_nccl_calls calls;
    const char *name;
    int version;
    ps_nccl_id id;
    ps_gpu_device *device; /* only the back end's thread uses it */
    ps_gpu_device card;    /* a copy, for the watcher to select */
    ps_collectives *host;
    int32_t rank, n_ranks;

    void *communicator;
    atomic_bool is_connected, is_closing, is_in_call, has_failed;
    ps_error failure; /* written before has_failed */
    atomic_int n_users;
};

const char *ps_nccl_name(const ps_gpu_device *device)
{
    return device->pci_vendor == PS_PCI_AMD ? "RCCL" : "NCCL";
}

int ps_nccl_version(const ps_nccl *nccl)
{
    return nccl->version;
}

static void nap(void)
{
    nanosleep(&(struct timespec){.tv_nsec = NAP_MS * 1000000L}, NULL);
}

static void let_go(ps_nccl *nccl)
{
    if (atomic_fetch_sub(&nccl->n_users, 1) == 1)
        free(nccl);
}

static ps_status translate(const ps_nccl *nccl, int result, const char *action, ps_error *error)
{
    if (result == PS_NCCL_SUCCESS)
        return PS_OK;
    return PS_FAIL(error, PS_ERROR_DEVICE, "%s cannot %s: %s", nccl->name, action,
                   nccl->calls.describe(result));
}

static ps_status check_ranks(ps_collectives *host, ps_error *error)
{
    return host->check ? host->check(host, error) : PS_OK;
}

/* ---- The watcher ---- */

static ps_status watch_until_closed(ps_nccl *nccl, ps_error *error)
{
    for (; !nccl->is_closing; nap()) {
        PS_TRY(check_ranks(nccl->host, error));
        int result = PS_NCCL_SUCCESS;
        const int asked = nccl->calls.poll(nccl->communicator, &result);
        if (result != PS_NCCL_IN_PROGRESS)
            PS_TRY(translate(nccl, asked ? asked : result, "reach the other ranks", error));
    }
    return PS_OK;
}

static void *run_watcher(void *context)
{
    ps_nccl *nccl = context;
    ps_gpu_device_select(&nccl->card);
    const int result =
        nccl->calls.connect(&nccl->communicator, nccl->n_ranks, nccl->id, nccl->rank);
    nccl->has_failed = translate(nccl, result, "connect the ranks", &nccl->failure) != PS_OK;
    if (!nccl->has_failed) {
        nccl->is_connected = true;
        nccl->has_failed = watch_until_closed(nccl, &nccl->failure) != PS_OK;
        /* No call begins after a failure. One that is stuck needs the abort to return. */
        for (int i = 0; i < CALL_NAPS && nccl->is_in_call; i++)
            nap();
        (nccl->has_failed ? nccl->calls.abort : nccl->calls.destroy)(nccl->communicator);
    }
    let_go(nccl);
    return NULL;
}

/* ---- Opening and closing ---- */

static bool load_library(ps_nccl *nccl)
{
    static const char *const nvidia[] = {"libnccl.so.2", "/usr/local/cuda/lib64/libnccl.so.2"};
    static const char *const amd[] = {"librccl.so.1", "/opt/rocm/lib/librccl.so.1"};
    /* The real ones can't work with an emulated GPU. */
    static const char *const emulated[] = {"libmock_nccl.so", NULL};
    ps_nccl_calls *calls = &nccl->calls;
    const ps_symbol symbols[] = {
        {"ncclGetVersion", &calls->get_version},
        {"ncclGetErrorString", &calls->describe},
        {"ncclGetUniqueId", &calls->make_id},
        {"ncclCommInitRank", &calls->connect},
        {"ncclCommGetAsyncError", &calls->poll},
        {"ncclCommAbort", &calls->abort},
        {"ncclCommDestroy", &calls->destroy},
        {"ncclAllGather", &calls->all_gather},
        {"ncclGroupStart", &calls->begin_group},
        {"ncclGroupEnd", &calls->end_group},
        {"ncclSend", &calls->send},
        {"ncclRecv", &calls->receive},
    };
    const unsigned vendor = nccl->card.pci_vendor;
    const char *const *paths = vendor == PS_PCI_AMD ? amd : vendor ? nvidia : emulated;
    for (size_t i = 0; i < PS_COUNT(nvidia) && paths[i]; i++)
        if (ps_system_load_library(paths[i], symbols, PS_COUNT(symbols)))
            return calls->get_version(&nccl->version) == PS_NCCL_SUCCESS &&
                   nccl->version >= OLDEST_VERSION;
    return false;
}

/* What a rank tells the others. Only the first makes an id. */
typedef struct {
    int32_t has_library, result;
    ps_nccl_id id;
} greeting;

static ps_status agree_on_id(ps_nccl *nccl, bool *all_have_library, ps_error *error)
{
    greeting own = {.has_library = load_library(nccl)}, all[PS_MAX_RANKS];
    if (own.has_library && nccl->rank == 0)
        own.result = nccl->calls.make_id(&own.id);
    PS_TRY(nccl->host->all_gather(nccl->host, &own, sizeof own, all, error));
    *all_have_library = true;
    for (int32_t rank = 0; rank < nccl->n_ranks; rank++)
        *all_have_library &= all[rank].has_library != 0;
    nccl->id = all[0].id;
    return *all_have_library ? translate(nccl, all[0].result, "start", error) : PS_OK;
}

static ps_status start_watcher(ps_nccl *nccl, ps_error *error)
{
    pthread_t watcher;
    nccl->n_users++;
    if (pthread_create(&watcher, NULL, run_watcher, nccl) != 0) {
        nccl->n_users--;
        return PS_FAIL(error, PS_ERROR_MEMORY, "cannot start a thread for %s", nccl->name);
    }
    pthread_detach(watcher);
    for (; !nccl->is_connected && !nccl->has_failed; nap())
        PS_TRY(check_ranks(nccl->host, error));
    ps_nccl_check(nccl);
    return ps_gpu_check(nccl->device, error);
}

ps_status ps_nccl_open(ps_gpu_device *device, ps_collectives *host, ps_nccl **opened,
                       ps_error *error)
{
    ps_nccl *nccl = *opened = malloc(sizeof *nccl);
    if (!nccl)
        return PS_FAIL_MEMORY(error);
    *nccl = (ps_nccl){.name = ps_nccl_name(device),
                      .device = device,
                      .card = *device,
                      .host = host,
                      .rank = host->rank,
                      .n_ranks = host->n_ranks,
                      .n_users = 1};
    bool all_have_library = false;
    PS_TRY(agree_on_id(nccl, &all_have_library, error));
    if (all_have_library)
        return start_watcher(nccl, error);
    free(nccl);
    *opened = NULL;
    return PS_OK;
}

void ps_nccl_close(ps_nccl *nccl)
{
    if (!nccl)
        return;
    nccl->is_closing = true;
    /* A watcher that is still connecting waits for a lost rank. */
    const int n_naps = nccl->is_connected ? CLOSING_NAPS : CALL_NAPS;
    for (int i = 0; i < n_naps && nccl->n_users > 1; i++)
        nap();
    let_go(nccl);
}

/* ---- Calls ---- */

void ps_nccl_check(ps_nccl *nccl)
{
    if (nccl->has_failed && nccl->device->failure.code == PS_OK)
        nccl->device->failure = nccl->failure;
}

/* The flag is set before the check, so either this sees a failure or the watcher sees the call. */
static bool begin_call(ps_nccl *nccl)
{
    nccl->is_in_call = true;
    ps_nccl_check(nccl);
    nccl->is_in_call = nccl->device->failure.code == PS_OK;
    return nccl->is_in_call;
}

static void end_call(ps_nccl *nccl, int result)
{
    nccl->is_in_call = false;
    ps_nccl_check(nccl);
    if (nccl->device->failure.code == PS_OK)
        translate(nccl, result, "queue an exchange", &nccl->device->failure);
}

void ps_nccl_gather(ps_nccl *nccl, const float *own, size_t count, float *all)
{
    if (begin_call(nccl))
        end_call(nccl, nccl->calls.all_gather(own, all, count, PS_NCCL_FLOAT32, nccl->communicator,
                                              nccl->device->stream));
}

static int send_and_receive(ps_nccl *nccl, const float *own, size_t count, size_t piece, float *all)
{
    const size_t n_received = ps_gpu_piece_floats(count, piece, nccl->rank);
    void *stream = nccl->device->stream;
    int result = PS_NCCL_SUCCESS;
    for (int32_t peer = 0; peer < nccl->n_ranks && !result; peer++) {
        result = nccl->calls.send(own + peer * piece, ps_gpu_piece_floats(count, piece, peer),
                                  PS_NCCL_FLOAT32, peer, nccl->communicator, stream);
        if (!result)
            result = nccl->calls.receive(all + peer * piece, n_received, PS_NCCL_FLOAT32, peer,
                                         nccl->communicator, stream);
    }
    return result;
}

void ps_nccl_deal(ps_nccl *nccl, const float *own, size_t count, size_t piece, float *all)
{
    if (!begin_call(nccl))
        return;
    int result = nccl->calls.begin_group();
    if (!result) {
        result = send_and_receive(nccl, own, count, piece, all);
        const int ended = nccl->calls.end_group();
        result = result ? result : ended;
    }
    end_call(nccl, result);
}
