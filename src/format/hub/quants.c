#include "format/hub/quants.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/json_edit.h"
#include "format/gguf.h"

/* Marks Unsloth's own mixes of types, which lie beside the plain ones. */
#define MIX_PREFIX "UD-"

enum { NO_MATCH = INT_MAX };

static const char *base_name(const char *name)
{
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

static bool starts_with(const char *text, const char *start)
{
    return strncasecmp(text, start, strlen(start)) == 0;
}

/* ---- Names ---- */

/* The name comes from a server, and becomes a path in the cache. */
static bool is_safe_path(const char *name)
{
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || ((c == name || c[-1] == '/') && strchr("./", *c)))
            return false;
    return strlen(name) < PATH_MAX / 4;
}

bool ps_hub_is_gguf_model(const char *name)
{
    static const char *const drafters[] = {"mtp-", "eagle3-", "dflash-"};
    const char *base = base_name(name);
    for (size_t i = 0; i < PS_COUNT(drafters); i++)
        if (starts_with(base, drafters[i]))
            return false;
    int32_t part;
    ps_gguf_name_parts(name, &part);
    /* An importance matrix is named so at its start or end, and a model made with one anywhere. */
    const bool is_importance_matrix =
        starts_with(base, "imatrix") ||
        (strcasestr(base, "imatrix.gguf") && !strcmp(ps_hub_quant_of(base).text, base));
    return ps_gguf_has_extension(name) && is_safe_path(name) && part <= 1 &&
           !strcasestr(name, "mmproj") && !is_importance_matrix;
}

static bool starts_quant(const char *text)
{
    static const char *const starts[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"};
    for (size_t i = 0; i < PS_COUNT(starts); i++)
        if (starts_with(text, starts[i]) && isdigit((unsigned char)text[strlen(starts[i])]))
            return true;
    return false;
}

ps_path ps_hub_quant_of(const char *name)
{
    /* The last word that looks like one, so that a file's name comes before its folder's. */
    const char *start = NULL, *end = name;
    for (const char *c = name; *c; c++)
        if (c >= end && (c == name || strchr("-._/ ", c[-1])) && starts_quant(c)) {
            start = c;
            end = c + strcspn(c, "-./ ");
        }
    ps_path quant;
    if (!start) {
        snprintf(quant.text, sizeof quant.text, "%s", name);
        return quant;
    }
    if (start - name >= (ptrdiff_t)strlen(MIX_PREFIX) &&
        starts_with(start - strlen(MIX_PREFIX), MIX_PREFIX)) {
        const char *prefix = start - strlen(MIX_PREFIX);
        start = prefix == name || !isalnum((unsigned char)prefix[-1]) ? prefix : start;
    }
    snprintf(quant.text, sizeof quant.text, "%.*s", (int)(end - start), start);
    for (char *c = quant.text; *c; c++)
        *c = (char)toupper((unsigned char)*c);
    return quant;
}

/* ---- Choosing ---- */

bool ps_hub_names_exactly(const char *quant, const char *name)
{
    return !strcasecmp(quant, name) || !strcasecmp(quant, ps_hub_quant_of(name).text);
}

/* An underscore joins words here, so that Q4_K isn't found in Q4_K_M. */
static bool has_words(const char *name, const char *words)
{
    for (const char *at = name; (at = strcasestr(at, words)); at++)
        if ((at == name || strchr("-./", at[-1])) && strchr("-./", at[strlen(words)]))
            return true;
    return false;
}

/* The lower, the better the file fits. */
static int rank_of(const char *name, const char *quant)
{
    /* The first two are llama.cpp's, and the others are types that load. */
    static const char *const defaults[] = {"Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "Q4_K_S",
                                           "Q5_K_M", "Q6_K", "Q4",   "BF16",  "F16"};
    if (!*quant) {
        int place = 0;
        while (place < (int)PS_COUNT(defaults) && rank_of(name, defaults[place]) == NO_MATCH)
            place++;
        return place == PS_COUNT(defaults) ? 2 * place : 2 * place + rank_of(name, defaults[place]);
    }
    return ps_hub_names_exactly(quant, name) ? 0 : has_words(name, quant) ? 1 : NO_MATCH;
}

/* Of two files that fit as well, the one with the plainer name. */
static bool comes_before(const char *name, const char *other)
{
    return strlen(name) != strlen(other) ? strlen(name) < strlen(other) : strcmp(name, other) < 0;
}

static const char *best_file(json_object *files, const char *quant)
{
    const char *best = NULL;
    int best_rank = NO_MATCH;
    json_object_iter file;
    json_object_object_foreachC(files, file)
    {
        const int rank = ps_hub_is_gguf_model(file.key) ? rank_of(file.key, quant) : NO_MATCH;
        if (rank < best_rank || (best && rank == best_rank && comes_before(file.key, best))) {
            best = file.key;
            best_rank = rank;
        }
    }
    return best;
}

int32_t ps_hub_missing_part(json_object *files, const char *name)
{
    const int32_t n_parts = PS_MAX(ps_gguf_name_parts(name, NULL), 1);
    for (int32_t part = 1; part <= n_parts; part++)
        if (!json_object_object_get_ex(files, ps_gguf_part_name(name, part).text, NULL))
            return part;
    return 0;
}

ps_status ps_hub_choose_gguf(json_object *files, const char *quant, const char **name,
                             ps_error *error)
{
    *name = best_file(files, quant);
    if (!*name) {
        const ps_path others = ps_hub_quant_words(files);
        return *others.text ? PS_FAIL(error, PS_ERROR_ARGUMENT, "there is no %s, only %s", quant,
                                      others.text)
                            : PS_FAIL(error, PS_ERROR_UNSUPPORTED, "the model has no GGUF files");
    }
    const int32_t missing = ps_hub_missing_part(files, *name);
    if (missing)
        return PS_FAIL(error, PS_ERROR_FORMAT, "the part %s is missing",
                       ps_gguf_part_name(*name, missing).text);
    return PS_OK;
}

/* ---- Listing ---- */

bool ps_hub_add_quants(json_object *files, json_object *quants)
{
    json_object_iter file;
    json_object_object_foreachC(files, file)
    {
        if (ps_hub_is_gguf_model(file.key) && !ps_hub_missing_part(files, file.key) &&
            !ps_json_add_or_null(quants, ps_hub_quant_of(file.key).text, NULL))
            return false;
    }
    return true;
}

ps_path ps_hub_quant_words(json_object *files)
{
    ps_path words = {""};
    json_object *quants = json_object_new_object();
    if (!quants)
        return words;
    ps_hub_add_quants(files, quants);
    json_object_iter quant;
    json_object_object_foreachC(quants, quant)
    {
        const size_t size = strlen(words.text);
        snprintf(words.text + size, sizeof words.text - size, "%s%s", size ? ", " : "", quant.key);
    }
    json_object_put(quants);
    return words;
}
