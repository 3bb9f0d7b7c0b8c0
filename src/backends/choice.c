#include "backends/choice.h"

#include <assert.h>
#include <math.h>

/* The best of the values that are not yet taken, or PS_NONE. */
static int32_t find_best(const float *values, const bool *taken, int32_t count)
{
    int32_t best = PS_NONE;
    for (int32_t i = 0; i < count; i++)
        if (!taken[i] && (best == PS_NONE || values[i] > values[best]))
            best = i;
    return best;
}

/* Takes the best `n_wanted`, in order, and returns how far the last is above the next. A rule that
 * leaves fewer is refused at load. */
static float take_best(const float *values, bool *taken, int32_t count, int32_t n_wanted,
                       int32_t *indices)
{
    float last = 0;
    for (int32_t i = 0; i < n_wanted; i++) {
        indices[i] = find_best(values, taken, count);
        assert(indices[i] != PS_NONE);
        taken[indices[i]] = true;
        last = values[indices[i]];
    }
    const int32_t next = find_best(values, taken, count);
    return next == PS_NONE ? INFINITY : last - values[next];
}

/* Marks the experts of the groups that are not kept, and returns the margin between groups. */
static float drop_groups(const ps_expert_rule *rule, const float *merits, bool *dropped)
{
    const int32_t size = rule->n_experts / rule->n_groups;
    float ratings[PS_MAX_EXPERTS];
    int32_t best[PS_MAX_EXPERTS];
    bool taken[PS_MAX_EXPERTS] = {false}, kept[PS_MAX_EXPERTS] = {false};
    for (int32_t group = 0; group < rule->n_groups; group++) {
        const float *own = merits + group * size;
        take_best(own, taken + group * size, size, 2, best);
        ratings[group] = own[best[0]] + own[best[1]];
    }
    const float margin = take_best(ratings, kept, rule->n_groups, rule->n_kept_groups, best);
    for (int32_t group = 0; group < rule->n_groups; group++)
        for (int32_t i = 0; i < size; i++)
            dropped[group * size + i] = !kept[group];
    return margin;
}

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static void weigh(const ps_expert_rule *rule, const float *logits, const int32_t *chosen,
                  ps_pick *picks)
{
    const bool is_softmax = rule->scoring == PS_SCORES_SOFTMAX;
    const float largest = logits[chosen[0]];
    float total = rule->normalise ? 1e-20f : is_softmax ? 0 : 1;
    for (int32_t i = 0; i < rule->n_experts && is_softmax && !rule->normalise; i++)
        total += expf(logits[i] - largest);
    for (int32_t i = 0; i < rule->n_chosen; i++) {
        const float logit = logits[chosen[i]];
        picks[i] = (ps_pick){chosen[i], is_softmax ? expf(logit - largest) : sigmoid(logit)};
        total += rule->normalise ? picks[i].weight : 0;
    }
    for (int32_t i = 0; i < rule->n_chosen; i++)
        picks[i].weight *= rule->gain / total;
}

float ps_choose_experts(const ps_plan *plan, const ps_experts_op *op, const float *logits,
                        ps_pick *picks)
{
    const ps_expert_rule *rule = &op->rule;
    const bool is_softmax = rule->scoring == PS_SCORES_SOFTMAX;
    const float *bias = op->score_bias == PS_NONE ? NULL : plan->vectors[op->score_bias].values;
    float merits[PS_MAX_EXPERTS] = {0};
    bool taken[PS_MAX_EXPERTS] = {false};
    int32_t chosen[PS_MAX_PICKS] = {0};
    for (int32_t i = 0; i < rule->n_experts; i++)
        merits[i] = is_softmax ? logits[i] : sigmoid(logits[i]) + (bias ? bias[i] : 0);
    float margin = rule->n_groups > 1 ? drop_groups(rule, merits, taken) : INFINITY;
    margin = fminf(margin, take_best(merits, taken, rule->n_experts, rule->n_chosen, chosen));
    weigh(rule, logits, chosen, picks);
    const float gate = rule->shared_is_gated ? sigmoid(logits[rule->n_experts]) : 1;
    for (int32_t i = 0; i < rule->n_shared; i++)
        picks[rule->n_chosen + i] = (ps_pick){rule->n_experts + i, gate * rule->shared_gain};
    return is_softmax ? margin : 4 * margin; /* a sigmoid's slope is at most a quarter */
}
