/* Checking a task and equipping its job, away from the runner's thread. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "engine/request.h"
#include "server/runner/reply.h"
#include "text/schema.h"

/* Tokens and alternatives that the choices of one request may hold together, and the bytes of
 * grammar that they may start from. */
enum { MAX_HELD_TOKENS = 1 << 23, MAX_GRAMMAR_BYTES = 1 << 26 };

#define SCHEMA_RULE "answer"

ps_request ps_job_request(const ps_job *job, int32_t choice)
{
    const ps_task *task = job->task;
    const ps_prompt *prompt = &task->prompts[choice / task->n_replies];
    ps_request request = task->request;
    request.prompt = prompt->ids;
    request.n_prompt = prompt->n_ids;
    request.starts_text |= task->conversation.messages != NULL;
    request.sampling.choice = choice % task->n_replies;
    request.prompt_logprobs &= request.sampling.choice == 0; /* the others share its scores */
    return request;
}

/* ---- Checks ---- */

static ps_status check_counts(const ps_task *task, ps_error *error)
{
    if (task->n_prompts < 1)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "the request has no prompt and no messages");
    const int64_t n_choices = (int64_t)task->n_prompts * task->n_replies;
    if (n_choices < 1 || n_choices > PS_MAX_CHOICES)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "n times the number of prompts must be from 1 to %d, not %lld",
                       PS_MAX_CHOICES, (long long)n_choices);
    const int32_t max_tokens = task->request.max_tokens;
    if (max_tokens >= 0 && task->min_tokens > max_tokens)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "min_tokens is %d, but max_tokens is only %d",
                       task->min_tokens, max_tokens);
    return PS_OK;
}

static ps_status check_stops(const ps_task *task, int32_t vocab_size, ps_error *error)
{
    if (task->n_stops > PS_MAX_STOPS)
        return PS_FAIL(error, PS_ERROR_ARGUMENT, "stop has %zu strings, but the limit is %d",
                       task->n_stops, PS_MAX_STOPS);
    for (size_t i = 0; i < task->n_stops; i++)
        if (task->stops[i].size == 0 || task->stops[i].size > PS_MAX_STOP_BYTES)
            return PS_FAIL(error, PS_ERROR_ARGUMENT, "stop[%zu] must have 1 to %d bytes", i,
                           PS_MAX_STOP_BYTES);
    for (size_t i = 0; i < task->n_stop_ids; i++)
        if (task->stop_ids[i] < 0 || task->stop_ids[i] >= vocab_size)
            return PS_FAIL(error, PS_ERROR_ARGUMENT,
                           "stop_token_ids names token %d, but the model's ids are 0 to %d",
                           task->stop_ids[i], vocab_size - 1);
    return PS_OK;
}

static ps_status check_prompts(const ps_job *job, ps_fault *fault)
{
    const ps_engine *engine = job->service->engine;
    const ps_task *task = job->task;
    const int32_t n_context = engine->limits.max_positions;
    ps_error *error = &fault->error;
    int64_t n_held = 0;
    for (int32_t i = 0; i < task->n_prompts; i++) {
        ps_request request = ps_job_request(job, i * task->n_replies);
        if (i > 0)
            request.n_biases = 0; /* they are checked, and may be many */
        if (ps_request_normalise(&request, engine->plan->vocab_size, n_context, error) != PS_OK) {
            fault->n_prompt = (int64_t)request.n_prompt;
            fault->n_context = n_context;
            return task->n_prompts > 1 ? ps_error_prefix(error, "prompt[%d]", i) : error->code;
        }
        n_held += (int64_t)request.n_prompt * (1 + request.n_prompt_top) * task->n_replies +
                  (int64_t)request.max_tokens * (1 + request.n_top) * task->n_replies;
    }
    if (n_held > MAX_HELD_TOKENS && task->n_prompts * task->n_replies > 1)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the choices could hold %lld tokens and alternatives, but the limit is %d; "
                       "lower max_tokens, n or the number of prompts",
                       (long long)n_held, MAX_HELD_TOKENS);
    return PS_OK;
}

/* ---- Constraints ---- */

const char *ps_job_constraint_name(const ps_job *job)
{
    const ps_task *task = job->task;
    if (!task->schema && !task->grammar.text)
        return "tool_choice";
    return task->constraint_field ? task->constraint_field : "grammar";
}

/* Appends the rules for the answer, if it is constrained, and names the first. */
static ps_status write_answer_rules(const ps_task *task, ps_buffer *gbnf, const char **rule,
                                    ps_error *error)
{
    if (task->schema) {
        *rule = SCHEMA_RULE;
        return ps_schema_to_gbnf(task->schema, task->schema, SCHEMA_RULE, gbnf, error);
    }
    if (task->grammar.text) {
        *rule = "root";
        ps_buffer_append(gbnf, task->grammar.text, task->grammar.size);
        ps_buffer_append_text(gbnf, "\n");
    }
    return PS_OK;
}

static ps_status create_matchers(ps_job *job, const ps_buffer *gbnf, const char *rule,
                                 ps_error *error)
{
    if (gbnf->failed)
        return PS_FAIL_MEMORY(error);
    if (!job->service->grammars)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED, "a model of random weights has no tokenizer");
    if (gbnf->size * job->outcome.n_choices > MAX_GRAMMAR_BYTES)
        return PS_FAIL(error, PS_ERROR_ARGUMENT,
                       "the grammar's %zu bytes times %d choices pass the limit of %d", gbnf->size,
                       job->outcome.n_choices, MAX_GRAMMAR_BYTES);
    const bool starts_text = ps_job_request(job, 0).starts_text;
    for (int32_t i = 0; i < job->outcome.n_choices; i++)
        PS_TRY(ps_matcher_create(job->service->grammars, gbnf->data, gbnf->size, rule, starts_text,
                                 &job->replies[i].matcher, error));
    return PS_OK;
}

static ps_status constrain(ps_job *job, ps_buffer *gbnf, ps_error *error)
{
    const ps_task *task = job->task;
    const char *rule = NULL;
    if (write_answer_rules(task, gbnf, &rule, error) != PS_OK)
        return ps_error_prefix(error, "%s", ps_job_constraint_name(job));
    if (!rule && !(task->conversation.messages &&
                   ps_conversation_needs_grammar(job->service->dialect, &task->conversation)))
        return PS_OK;
    if (task->conversation.messages) {
        PS_TRY(ps_conversation_grammar(job->service->dialect, &task->conversation, &task->rendered,
                                       rule, gbnf, error));
        rule = PS_REPLY_RULE;
    }
    if (create_matchers(job, gbnf, rule, error) != PS_OK)
        return ps_error_prefix(error, "%s", ps_job_constraint_name(job));
    return PS_OK;
}

/* Under tool_choice "none" the tools stay in the prompt, so a model may well try to call one. */
static ps_status ban_calls(ps_task *task, const ps_service *service, ps_error *error)
{
    const ps_conversation *conversation = &task->conversation;
    if (!conversation->messages || conversation->tool_choice != PS_TOOLS_NONE ||
        !ps_json_length(conversation->tools))
        return PS_OK;
    const int32_t token = ps_dialect_describe(service->dialect).call_token;
    if (token < 0 || token >= service->engine->plan->vocab_size)
        return PS_OK;
    ps_request *request = &task->request;
    ps_logit_bias *biases = ps_arena_alloc(&task->memory, request->n_biases + 1, sizeof *biases);
    if (!biases)
        return PS_FAIL_MEMORY(error);
    for (size_t i = 0; i < request->n_biases; i++)
        biases[i] = request->biases[i];
    biases[request->n_biases++] = (ps_logit_bias){token, -INFINITY};
    request->biases = biases;
    return PS_OK;
}

/* ---- Equipping ---- */

static bool collect_ends(ps_job *job)
{
    const ps_engine *engine = job->service->engine;
    const ps_task *task = job->task;
    job->ends = ps_token_set_create(engine->plan->vocab_size);
    if (!job->ends)
        return false;
    for (size_t i = 0; i < task->n_stop_ids; i++)
        ps_token_set_add(job->ends, task->stop_ids[i]);
    for (size_t i = 0; !task->request.ignore_eos && i < engine->defaults.stop_ids.count; i++)
        if (engine->defaults.stop_ids.ids[i] < engine->plan->vocab_size)
            ps_token_set_add(job->ends, engine->defaults.stop_ids.ids[i]);
    return true;
}

static ps_status encode_reasoning_end(ps_job *job, ps_error *error)
{
    const ps_task *task = job->task;
    const ps_engine *engine = job->service->engine;
    const int32_t max_tokens = task->request.max_tokens;
    if (!task->conversation.messages || task->thinking_budget < 0 ||
        (max_tokens >= 0 && task->thinking_budget >= max_tokens))
        return PS_OK;
    const char *text = ps_dialect_describe(job->service->dialect).reasoning_end;
    if (!text)
        return PS_OK;
    PS_TRY(ps_tokenizer_encode(engine->tokenizer, text, strlen(text), /*add_special=*/false,
                               &job->reasoning_end, &job->n_reasoning_end, error));
    bool is_drawable = job->n_reasoning_end > 0;
    for (size_t i = 0; i < job->n_reasoning_end; i++)
        is_drawable &= job->reasoning_end[i] < engine->plan->vocab_size;
    if (!is_drawable)
        return PS_FAIL(error, PS_ERROR_UNSUPPORTED,
                       "a thinking budget needs tokens for %s, which the model lacks", text);
    return PS_OK;
}

/* Room for a prompt's scores. Each has its id, and points to room for its alternatives. */
static ps_scored_token *allocate_scores(ps_arena *memory, const ps_request *request)
{
    const size_t n_top = request->n_prompt_top;
    ps_scored_token *scores = ps_arena_alloc(memory, request->n_prompt, sizeof *scores);
    ps_token_logprob *top = ps_arena_alloc(memory, request->n_prompt * n_top, sizeof *top);
    for (size_t i = 0; scores && top && i < request->n_prompt; i++)
        scores[i] = (ps_scored_token){.id = request->prompt[i], .top = top + i * n_top};
    return top ? scores : NULL;
}

static bool allocate_choices(ps_job *job)
{
    ps_outcome *outcome = &job->outcome;
    const int32_t n_choices = job->task->n_prompts * job->task->n_replies;
    outcome->choices = calloc(n_choices, sizeof *outcome->choices);
    job->replies = calloc(n_choices, sizeof *job->replies);
    if (!outcome->choices || !job->replies)
        return false;
    outcome->n_choices = n_choices;
    return true;
}

static bool open_inputs(ps_job *job)
{
    const ps_task *task = job->task;
    ps_outcome *outcome = &job->outcome;
    float *vector =
        ps_arena_alloc(&outcome->memory, task->n_prompts, task->vector_size * sizeof *vector);
    if (!vector || !allocate_choices(job))
        return false;
    for (int32_t i = 0; i < outcome->n_choices; i++, vector += task->vector_size) {
        const int32_t n_prompt = (int32_t)task->inputs[i].n_ids;
        outcome->n_prompt += n_prompt;
        outcome->choices[i] = (ps_choice){.vector = vector, .n_prompt = n_prompt};
        job->replies[i] = (ps_reply){.job = job, .choice = i, .vector = vector};
    }
    return true;
}

static bool open_choices(ps_job *job)
{
    ps_outcome *outcome = &job->outcome;
    if (!allocate_choices(job))
        return false;
    ps_scored_token *scores = NULL;
    for (int32_t i = 0; i < outcome->n_choices; i++) {
        const ps_request request = ps_job_request(job, i);
        if (request.sampling.choice == 0)
            outcome->n_prompt += (int64_t)request.n_prompt;
        if (request.prompt_logprobs)
            scores = allocate_scores(&outcome->memory, &request);
        outcome->choices[i] =
            (ps_choice){.prompt_scores = scores, .n_prompt = (int32_t)request.n_prompt};
        job->replies[i] = (ps_reply){.job = job, .choice = i, .prompt_scores = scores};
        if ((request.prompt_logprobs && !scores) || !ps_reply_open(&job->replies[i]))
            return false;
    }
    return true;
}

static ps_status build(ps_job *job, ps_task *task, ps_fault *fault)
{
    ps_error *error = &fault->error;
    if (task->inputs)
        return open_inputs(job) ? PS_OK : PS_FAIL_MEMORY(error);
    PS_TRY(ps_task_prepare(task, job->service, error));
    PS_TRY(check_counts(task, error));
    PS_TRY(check_stops(task, job->service->engine->plan->vocab_size, error));
    PS_TRY(ban_calls(task, job->service, error));
    PS_TRY(check_prompts(job, fault));
    if (!collect_ends(job) || !open_choices(job))
        return PS_FAIL_MEMORY(error);
    PS_TRY(encode_reasoning_end(job, error));
    ps_buffer gbnf = {0};
    const ps_status status = constrain(job, &gbnf, error);
    ps_buffer_free(&gbnf);
    return status;
}

ps_status ps_job_create(const ps_service *service, ps_task *task, ps_job **job, ps_fault *fault)
{
    *job = calloc(1, sizeof **job);
    if (!*job)
        return PS_FAIL_MEMORY(&fault->error);
    (*job)->service = service;
    (*job)->task = task;
    (*job)->arrival_time = ps_system_seconds();
    const ps_status status = build(*job, task, fault);
    if (status != PS_OK) {
        ps_job_destroy(*job);
        *job = NULL;
    }
    return status;
}

void ps_job_close_replies(ps_job *job)
{
    for (int32_t i = 0; job->replies && i < job->outcome.n_choices; i++)
        ps_reply_close(&job->replies[i]);
    free(job->replies);
    job->replies = NULL;
}

void ps_job_destroy(ps_job *job)
{
    if (!job)
        return;
    ps_job_close_replies(job);
    ps_outcome_free(&job->outcome);
    free(job->ends);
    free(job->reasoning_end);
    free(job);
}

const ps_outcome *ps_job_outcome(const ps_job *job)
{
    return &job->outcome;
}
