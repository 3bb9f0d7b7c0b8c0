/* The stages of backends/sampling.h and its two routes, on either set of candidates. */
#ifndef PS_BACKENDS_GPU_SAMPLE_CHAIN_CUH
#define PS_BACKENDS_GPU_SAMPLE_CHAIN_CUH

#include "backends/gpu/kernels/sample_sets.cuh"

/* The smallest key that a token with this logit can have. */
DEVICE_FN Word floor_of(float logit)
{
    return ps_sample_key(logit, 0) >> 32 << 32;
}

/* The set holds the best top_k keys at least; all of them when top-k is off or top-n-sigma on. */
template <class Set>
struct Chain {
    Set set;
    const ps_gpu_output &output;
    const ps_sampling &sampling;
    Word best_key;
    float max_logit, coldness;
    uint64_t stream;
    int n_rounds = 0;

    /* What the stages so far keep */
    Word floor = floor_of(-PS_LOGIT_LIMIT), typical_floor = 0, ceiling = ~0ull;
    float mean_gap = 0;

    DEVICE_FN Chain(Set candidates, const ps_gpu_output &of, Word best)
        : set(candidates), output(of), sampling(of.sampling), best_key(best),
          max_logit(ps_sample_key_value(best)), coldness(1 / ps_sample_cut_temperature(&sampling)),
          stream(ps_sample_stream(sampling.seed, sampling.choice, of.position))
    {
    }

    DEVICE_FN float gap(Word key) const
    {
        return ps_sample_gap(ps_sample_key_value(key), max_logit, coldness);
    }

    DEVICE_FN Word mass(Word key) const
    {
        return ps_sample_mass(gap(key));
    }

    DEVICE_FN Word typical_rank(Word key) const
    {
        return ps_sample_typical_key(gap(key), mean_gap, ps_sample_key_token(key));
    }

    DEVICE_FN Word score(Word key) const
    {
        const int token = ps_sample_key_token(key);
        return ps_sample_key(ps_sample_score(ps_sample_key_value(key), max_logit,
                                             sampling.temperature, stream, token),
                             token);
    }

    DEVICE_FN bool keeps(Word key) const
    {
        return key >= floor && (!typical_floor || typical_rank(key) >= typical_floor) &&
               (key <= ceiling || ps_sample_in_set(output.spared, ps_sample_key_token(key)));
    }

    DEVICE_FN void raise_floor(Word key)
    {
        floor = Max()(floor, key);
    }

    template <class Visit>
    DEVICE_FN Totals total_kept(Visit visit)
    {
        return set.total([&](Word key, Totals &totals) {
            if (keeps(key))
                visit(key, totals);
        });
    }

    /* Their mass in `sum`, typical's terms in `second_sum`, and the first of them. */
    DEVICE_FN Totals weigh_kept()
    {
        return total_kept([&](Word key, Totals &totals) {
            const Word own = mass(key);
            totals.sum += own;
            totals.second_sum += ps_sample_typical_term(gap(key), own);
            totals.offer(key);
        });
    }

    /* The last kept key that has at least this mass, or all ones. */
    DEVICE_FN Word last_with_mass(Word least)
    {
        return ~total_kept([&](Word key, Totals &totals) {
                    if (mass(key) >= least)
                        totals.offer(~key);
                }).largest;
    }

    /* ---- The stages ---- */

    DEVICE_FN void cut_by_sigma()
    {
        const float step = ps_sample_sigma_step(max_logit, ps_sample_key_value(last_with_mass(0)));
        const Totals spread = total_kept([&](Word key, Totals &totals) {
            const Word steps = ps_sample_sigma_steps(ps_sample_key_value(key), max_logit, step);
            totals.count++;
            totals.sum += steps;
            totals.second_sum += steps * steps;
        });
        raise_floor(floor_of(ps_sample_sigma_floor(sampling.top_n_sigma, max_logit, step,
                                                   spread.count, spread.sum, spread.second_sum)));
    }

    DEVICE_FN void cut_by_top_k()
    {
        raise_floor(set.cut(sampling.top_k, CountKeys()));
    }

    DEVICE_FN void cut_by_typical()
    {
        const Totals kept = weigh_kept();
        mean_gap = ps_sample_mean_gap(kept.second_sum, kept.sum);
        typical_floor =
            set.cut(ps_sample_typical_limit(kept.sum, sampling.typical_p), [&](Word key) {
                return keeps(key) ? Grade{typical_rank(key), mass(key)} : Grade{};
            });
    }

    DEVICE_FN void cut_by_top_p()
    {
        raise_floor(set.cut(ps_sample_mass_limit(weigh_kept().sum, sampling.top_p), [&](Word key) {
            return keeps(key) ? Grade{key, mass(key)} : Grade{};
        }));
    }

    DEVICE_FN Word min_p_floor(Word first_key) const
    {
        return floor_of(ps_sample_floor(&sampling, ps_sample_key_value(first_key)));
    }

    /* ---- The routes ---- */

    DEVICE_FN int select()
    {
        if (sampling.top_k > 0)
            cut_by_top_k();
        if (sampling.typical_p < 1)
            cut_by_typical();
        if (sampling.top_p < 1)
            cut_by_top_p();
        raise_floor(min_p_floor(typical_floor ? weigh_kept().largest : best_key));
        if (ps_sample_xtc_strikes(&sampling, stream))
            ceiling =
                last_with_mass(ps_sample_mass_limit(weigh_kept().sum, sampling.xtc_threshold));
        const bool is_greedy = ps_sample_is_greedy(&sampling);
        return ps_sample_key_token(total_kept([&](Word key, Totals &totals) {
                                       totals.offer(is_greedy ? key : score(key));
                                   }).largest);
    }

    /* The count and mass of the kept keys above `key`, and the best score of those from `pool`. */
    DEVICE_FN Totals survey_above(Word key, Word pool)
    {
        return total_kept([&](Word other, Totals &totals) {
            if (other <= key)
                return;
            totals.count++;
            totals.sum += mass(other);
            if (other >= pool)
                totals.offer(score(other));
        });
    }

    /* Whether top-p keeps a candidate that top-k keeps. The mass that top-k keeps lies between
     * `least` and `most`, and is found only when those two don't settle it. */
    DEVICE_FN bool passes_top_p(Word key, const Totals &above, Word &least, Word &most)
    {
        if (sampling.top_k > 0) {
            const Word own = mass(key), most_of_a_later = own + (own >> 19) + 1;
            least = Max()(least, above.sum + own);
            const Word bound = above.sum + (sampling.top_k - above.count) * most_of_a_later;
            most = bound < most ? bound : most;
            if (above.sum >= ps_sample_mass_limit(least, sampling.top_p) &&
                above.sum < ps_sample_mass_limit(most, sampling.top_p)) {
                cut_by_top_k();
                least = most = weigh_kept().sum;
            }
        }
        return above.sum < ps_sample_mass_limit(most, sampling.top_p);
    }

    /* The token, or -1 when the rounds run out. The pass that judges a candidate also draws the
     * next one. */
    DEVICE_FN int reject(const LogitRow &row)
    {
        const Word pool = min_p_floor(best_key);
        Totals above = survey_above(0, pool);
        Word least_mass = 0, most_mass = above.sum;
#pragma unroll 1
        while (n_rounds < PS_MAX_ROUNDS) {
            n_rounds++;
            const int token = ps_sample_key_token(above.largest);
            if (token == ps_sample_key_token(best_key) || (!sampling.top_k && sampling.top_p >= 1))
                return token;
            const Word key = row.key_of(token);
            above = survey_above(key, pool);
            if ((!sampling.top_k || above.count < (Word)sampling.top_k) &&
                (sampling.top_p >= 1 || passes_top_p(key, above, least_mass, most_mass)))
                return token;
        }
        return -1;
    }

    DEVICE_FN int draw(const LogitRow &row)
    {
        if (sampling.top_n_sigma > 0)
            cut_by_sigma();
        const int token = output.route == PS_ROUTE_REJECTION ? reject(row) : -1;
        return token >= 0 ? token : select();
    }
};

#endif
