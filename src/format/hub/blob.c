#include "format/hub/blob.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "format/hub/disk.h"

#define PARTIAL_SUFFIX ".incomplete"

/* A blob being written, and the digest of what it holds so far. */
typedef struct {
    const ps_hub_session *session;
    const ps_hub_file *file;
    ps_path path;
    int descriptor;
    EVP_MD_CTX *digest;
    ps_progress progress;
} partial_blob;

ps_path ps_hub_url_path(const ps_hub_session *session, const char *name)
{
    ps_path path;
    size_t size = snprintf(path.text, sizeof path.text, "%s/resolve/%s/", session->repository->name,
                           session->commit.text);
    for (const unsigned char *c = (const unsigned char *)name; *c && size < sizeof path.text; c++) {
        const bool is_plain = (*c < 0x80 && isalnum(*c)) || strchr("/._-", *c);
        size += snprintf(path.text + size, sizeof path.text - size, is_plain ? "%c" : "%%%02X", *c);
    }
    return path;
}

/* FOLDER/HASH and a suffix. */
static ps_path hash_path(const char *folder, const ps_hub_file *file, const char *suffix)
{
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%s%s", file->facts.hash, suffix);
    return ps_path_join(folder, name);
}

static ps_path blob_path(const ps_hub_session *session, const ps_hub_file *file, const char *suffix)
{
    return hash_path(ps_path_join(session->repository->folder.text, "blobs").text, file, suffix);
}

static bool is_whole(const char *path, const ps_hub_file *file)
{
    return ps_disk_file_size(path) == file->facts.size_bytes;
}

ps_status ps_hub_describe(const ps_hub_session *session, ps_hub_file *file, ps_error *error)
{
    const int64_t max_size_bytes = INT64_C(1) << 48; /* so that sums of sizes can't overflow */
    ps_hub_file_facts *facts = &file->facts;
    PS_TRY(ps_hub_head(session->client, ps_hub_url_path(session, file->name).text, facts, error));
    if (!ps_hub_is_hash(facts->hash, PS_HUB_SHA1_DIGITS) &&
        !ps_hub_is_hash(facts->hash, PS_HUB_SHA256_DIGITS))
        return PS_FAIL(error, PS_ERROR_NETWORK, "the hub's ETag \"%s\" is no checksum",
                       facts->hash);
    if (facts->size_bytes < 0 || facts->size_bytes > max_size_bytes)
        return PS_FAIL(error, PS_ERROR_NETWORK, "the hub gives no valid size");
    return PS_OK;
}

uint64_t ps_hub_missing_bytes(const ps_hub_session *session, const ps_hub_file *file)
{
    if (is_whole(ps_path_join(session->snapshot.text, file->name).text, file) ||
        is_whole(blob_path(session, file, "").text, file))
        return 0;
    const int64_t kept = ps_disk_file_size(blob_path(session, file, PARTIAL_SUFFIX).text);
    return file->facts.size_bytes - (kept > 0 && kept <= file->facts.size_bytes ? kept : 0);
}

/* A large file's hash is its SHA-256. A small one's is git's: SHA-1, with a header. */
static ps_status start_digest(partial_blob *blob, ps_error *error)
{
    const ps_hub_file_facts *facts = &blob->file->facts;
    const bool is_git = strlen(facts->hash) == PS_HUB_SHA1_DIGITS;
    blob->progress.done_bytes = 0;
    if (!EVP_DigestInit_ex(blob->digest, is_git ? EVP_sha1() : EVP_sha256(), NULL))
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "libcrypto can't compute the checksum");
    if (is_git) {
        char header[32];
        const int size = snprintf(header, sizeof header, "blob %" PRId64, facts->size_bytes);
        EVP_DigestUpdate(blob->digest, header, size + 1);
    }
    return PS_OK;
}

static bool digest_matches(partial_blob *blob)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    EVP_DigestFinal_ex(blob->digest, digest, &size);
    for (size_t i = 0; i < size; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return !strcmp(digits, blob->file->facts.hash);
}

static ps_status start_afresh(partial_blob *blob, ps_error *error)
{
    if (ftruncate(blob->descriptor, 0) != 0)
        return PS_FAIL_ERRNO(error, blob->path.text);
    return start_digest(blob, error);
}

/* Takes in what an earlier run left. */
static ps_status digest_kept_part(partial_blob *blob, ps_error *error)
{
    PS_TRY(start_digest(blob, error));
    char chunk[64 << 10];
    ssize_t size;
    while ((size = read(blob->descriptor, chunk, sizeof chunk)) > 0) {
        EVP_DigestUpdate(blob->digest, chunk, size);
        blob->progress.done_bytes += size;
    }
    return size < 0 ? PS_FAIL_ERRNO(error, blob->path.text) : PS_OK;
}

static void report_progress(partial_blob *blob, bool ended)
{
    const ps_settings *settings = blob->session->settings;
    blob->progress.ended = ended;
    if (settings->progress)
        settings->progress(settings->progress_user, &blob->progress);
}

static ps_status append_bytes(void *user, uint64_t offset, const char *bytes, size_t size,
                              ps_error *error)
{
    partial_blob *blob = user;
    if (offset != blob->progress.done_bytes)
        PS_TRY(start_afresh(blob, error));
    if (offset + size > blob->progress.total_bytes)
        return PS_FAIL(error, PS_ERROR_NETWORK, "longer than the %" PRIu64 " bytes announced",
                       blob->progress.total_bytes);
    for (size_t done = 0; done < size;) {
        const ssize_t written = write(blob->descriptor, bytes + done, size - done);
        if (written < 0)
            return PS_FAIL_ERRNO(error, blob->path.text);
        done += written;
    }
    EVP_DigestUpdate(blob->digest, bytes, size);
    blob->progress.done_bytes += size;
    report_progress(blob, false);
    return PS_OK;
}

static ps_status receive_rest(partial_blob *blob, ps_error *error)
{
    const ps_progress *progress = &blob->progress;
    if (progress->done_bytes >= progress->total_bytes)
        return PS_OK;
    const ps_status status =
        ps_hub_get(blob->session->client, ps_hub_url_path(blob->session, blob->file->name).text,
                   progress->done_bytes, append_bytes, blob, error);
    report_progress(blob, true);
    if (status == PS_OK && progress->done_bytes < progress->total_bytes)
        return PS_FAIL(error, PS_ERROR_NETWORK, "ended after %" PRIu64 " of %" PRIu64 " bytes",
                       progress->done_bytes, progress->total_bytes);
    return status;
}

/* After a failure the file keeps what a later run can resume from. */
static ps_status complete_blob(partial_blob *blob, ps_error *error)
{
    PS_TRY(digest_kept_part(blob, error));
    const bool resumed = blob->progress.done_bytes > 0;
    PS_TRY(receive_rest(blob, error));
    bool matches = digest_matches(blob);
    if (!matches && resumed) { /* the kept part may be the damaged one */
        PS_TRY(start_afresh(blob, error));
        PS_TRY(receive_rest(blob, error));
        matches = digest_matches(blob);
    }
    if (!matches) {
        unlink(blob->path.text);
        return PS_FAIL(error, PS_ERROR_NETWORK, "the download doesn't match its checksum %s",
                       blob->file->facts.hash);
    }
    return fsync(blob->descriptor) == 0 ? PS_OK : PS_FAIL_ERRNO(error, blob->path.text);
}

static ps_status download_blob(const ps_hub_session *session, const ps_hub_file *file,
                               const char *destination, ps_error *error)
{
    partial_blob blob = {.session = session,
                         .file = file,
                         .path = blob_path(session, file, PARTIAL_SUFFIX),
                         .progress = {.name = file->name, .total_bytes = file->facts.size_bytes}};
    PS_TRY(ps_disk_make_parents(blob.path.text, error));
    blob.descriptor = open(blob.path.text, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (blob.descriptor < 0)
        return PS_FAIL_ERRNO(error, blob.path.text);
    blob.digest = EVP_MD_CTX_new();
    ps_status status = blob.digest ? complete_blob(&blob, error) : PS_FAIL_MEMORY(error);
    EVP_MD_CTX_free(blob.digest);
    close(blob.descriptor);
    if (status == PS_OK && rename(blob.path.text, destination) != 0)
        status = PS_FAIL_ERRNO(error, destination);
    return status;
}

/* The way from the file's place in a snapshot to its blob. */
static ps_path link_target(const ps_hub_file *file)
{
    ps_path target = hash_path("../../blobs", file, "");
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/'))
        target = ps_path_join("..", target.text);
    return target;
}

static ps_status fetch_under_lock(const ps_hub_session *session, const ps_hub_file *file,
                                  const char *link, ps_error *error)
{
    if (is_whole(link, file)) /* another process got there first */
        return PS_OK;
    PS_TRY(ps_disk_make_parents(link, error));
    const ps_path blob = blob_path(session, file, "");
    if (!is_whole(blob.text, file))
        PS_TRY(download_blob(session, file, blob.text, error));
    unlink(link);
    if (symlink(link_target(file).text, link) != 0 && !is_whole(link, file))
        return PS_FAIL(error, PS_ERROR_FILE, "can't make the link %s: %s", link, strerror(errno));
    return PS_OK;
}

ps_status ps_hub_fetch(const ps_hub_session *session, const ps_hub_file *file, ps_error *error)
{
    const ps_path link = ps_path_join(session->snapshot.text, file->name);
    if (is_whole(link.text, file))
        return PS_OK;
    int lock;
    PS_TRY(ps_disk_lock(session->settings,
                        hash_path(session->repository->locks.text, file, ".lock").text, &lock,
                        error));
    const ps_status status = fetch_under_lock(session, file, link.text, error);
    close(lock);
    return status;
}
