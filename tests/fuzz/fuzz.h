/* What the fuzz targets share. docs/fuzzing.md says how to run them. */
#ifndef FUZZ_H
#define FUZZ_H

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "text/dialect.h"
#include "text/tokenizer/unicode.h"

/* A target aborts when a promise is broken, and returns whether the parsers took the input. */
typedef struct {
    const char *name;
    bool (*run)(const ps_slice *parts);
    int n_mutants; /* in the seeded run */
} fuzz_target;

/* Lines of "===" cut an input into these parts. The `data` of one that is missing is NULL. */
enum { FUZZ_N_PARTS = 3 };

const fuzz_target *fuzz_find_target(const char *name);
bool fuzz_run(const fuzz_target *target, ps_slice input);

bool fuzz_json(const ps_slice *parts);        /* text */
bool fuzz_safetensors(const ps_slice *parts); /* header, data, index; or only a whole file */
bool fuzz_gguf(const ps_slice *parts);        /* file */
bool fuzz_tokenizer(const ps_slice *parts);   /* tokenizer.json, text */
bool fuzz_trace(const ps_slice *parts);       /* CSV, run.json */
bool fuzz_jinja(const ps_slice *parts);       /* template, variables */
bool fuzz_grammar(const ps_slice *parts);     /* GBNF */
bool fuzz_schema(const ps_slice *parts);      /* JSON Schema */
bool fuzz_reply(const ps_slice *parts);       /* dialect, reply, tools */
bool fuzz_request(const ps_slice *parts);     /* path and model, body, the model's reply */

/* ---- support.c ---- */

#define REQUIRE(promise) ((promise) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #promise))
_Noreturn void fuzz_fail(const char *file, int line, const char *promise);

/* The same for a call that has an `error` in scope, whose message is then shown. */
#define REQUIRE_OK(call) ((call) == PS_OK ? (void)0 : fuzz_fail(__FILE__, __LINE__, error.message))

/* Whether a call succeeded. A failure must have its code and a one-line message. */
bool fuzz_took(ps_status status, const ps_error *error);
extern ps_error fuzz_last_refusal;
bool fuzz_is_utf8(ps_slice text);
bool fuzz_has(ps_slice text, const char *word);
/* Text that is JSON, or nests too deeply to tell. */
void fuzz_require_json(ps_slice text);

/* A temporary folder, which goes when the process exits. */
const char *fuzz_folder(void);
/* Replaces a file in it, or only removes it if `content.data` is NULL. */
ps_path fuzz_write(const char *name, ps_slice content);

/* ---- model.c ---- */

enum { FUZZ_END_TOKEN = 0 };

/* It can spell any text, and has a few longer and a few special tokens. */
const ps_tokenizer *fuzz_model_tokenizer(void);
/* The dialect of a made-up template. `names` may hold the name of a form of calls, and the sign of
 * a form of reasoning (text/dialect/forms.c). */
ps_dialect *fuzz_model_dialect(ps_slice names);
/* An engine's model, until the next call. `names` may hold "uncased", and for a reranker that is a
 * decoder "question". */
struct ps_model *fuzz_model_for(ps_use use, ps_slice names);

#endif
