/* A stand-in for NCCL between forked ranks with emulated GPUs. As the real one does, it waits for
 * the other ranks until it is aborted. It ends the process when it is misused. */
#include "mock_nccl.h"

enum { FLOAT32 = 7 };

typedef struct {
    char internal[128];
} unique_id;

typedef struct communicator communicator;

typedef struct call {
    enum { GATHER, SEND, RECEIVE } kind;
    const void *from;
    void *to, *stream;
    size_t count;
    int peer;
    communicator *of;
    struct call *earlier;
} call;

struct communicator {
    int rank, n_ranks;
    atomic_bool has_ended;
    bool is_warm[RECEIVE + 1];
    call *calls;
    communicator *earlier;
};

mock_nccl mock;
static communicator *communicators; /* kept, so that a use after the end shows */
static call *group[2 * MOST_RANKS];
static int n_grouped = -1;

int ncclGetVersion(int *version)
{
    *version = mock.version;
    return 0;
}

const char *ncclGetErrorString(int result)
{
    return result == MOCK_REMOTE_ERROR ? "the mock's remote error" : "the mock's system error";
}

int ncclGetUniqueId(unique_id *id)
{
    memset(id, getpid() % 255 + 1, sizeof *id);
    return 0;
}

int ncclCommInitRank(communicator **made, int n_ranks, unique_id id, int rank)
{
    while (mock.hangs_in_connect)
        usleep(10000);
    if (mock.connect_result)
        return mock.connect_result;
    communicator *own = *made = calloc(1, sizeof *own);
    require(own != NULL, "there is memory");
    *own = (communicator){rank, n_ranks, .earlier = communicators};
    communicators = own;
    unique_id all[MOST_RANKS];
    gather_by_mail(mock.mail, rank, n_ranks, &id, sizeof id, all, &own->has_ended);
    require(id.internal[127] && !memcmp(&id, all, sizeof id), "all ranks have the first one's id");
    return 0;
}

int ncclCommGetAsyncError(communicator *own, int *result)
{
    require(!own->has_ended, "nothing follows a communicator's end");
    *result = mock.async_result;
    return 0;
}

static int end(communicator *own, atomic_int *count)
{
    ++*count;
    require(!atomic_exchange(&own->has_ended, true), "a communicator ends once");
    return 0;
}

int ncclCommAbort(communicator *own)
{
    return end(own, &mock.n_aborted);
}

/* The real one would wait, and for a graph without end. */
int ncclCommDestroy(communicator *own)
{
    require(mock.count_held() == 0, "a communicator outlives its work and its graphs");
    return end(own, &mock.n_destroyed);
}

static void run(void *argument)
{
    const call *move = argument;
    const communicator *own = move->of;
    const size_t size = move->count * sizeof(float);
    if (move->kind == GATHER)
        gather_by_mail(mock.mail, own->rank, own->n_ranks, move->from, size, move->to,
                       &own->has_ended);
    else if (move->kind == SEND)
        post(&mock.mail->from_to[own->rank][move->peer], move->from, size, &own->has_ended);
    else
        fetch(&mock.mail->from_to[move->peer][own->rank], move->to, size, &own->has_ended);
}

/* The emulator has a stream only while it captures. */
static int queue(call move, int type)
{
    communicator *own = move.of;
    require(type == FLOAT32, "only floats move");
    require(!own->has_ended, "nothing follows a communicator's end");
    require(!move.stream || own->is_warm[move.kind], "a call's first use isn't in a capture");
    require((move.kind == GATHER) == (n_grouped < 0), "sends and receives come in a group");
    if (mock.call_result)
        return mock.call_result;
    own->is_warm[move.kind] = true;
    mock.n_captured_calls += move.stream != NULL;
    move.earlier = own->calls;
    own->calls = malloc(sizeof move);
    require(own->calls != NULL, "there is memory");
    *own->calls = move;
    if (move.kind == GATHER)
        mock.enqueue(move.stream, run, own->calls);
    else
        group[n_grouped++] = own->calls;
    return 0;
}

int ncclAllGather(const void *from, void *to, size_t count, int type, communicator *own,
                  void *stream)
{
    return queue((call){GATHER, from, to, stream, count, .of = own}, type);
}

int ncclSend(const void *from, size_t count, int type, int peer, communicator *own, void *stream)
{
    return queue((call){SEND, from, NULL, stream, count, peer, .of = own}, type);
}

int ncclRecv(void *to, size_t count, int type, int peer, communicator *own, void *stream)
{
    return queue((call){RECEIVE, NULL, to, stream, count, peer, .of = own}, type);
}

int ncclGroupStart(void)
{
    require(n_grouped < 0, "each group is ended");
    n_grouped = 0;
    return 0;
}

int ncclGroupEnd(void)
{
    for (unsigned kind = SEND; kind <= RECEIVE; kind++)
        for (int i = 0; i < n_grouped; i++)
            if (group[i]->kind == kind)
                mock.enqueue(group[i]->stream, run, group[i]);
    n_grouped = -1;
    mock.n_groups++;
    return 0;
}
