/* What soft_max and attention both do to their scores. */
#ifndef GGP_SCORES_H
#define GGP_SCORES_H

#include <float.h>
#include <math.h>

#include "floats.h"

/* ALiBi's factor for the mask. */
static inline float mask_slope(double max_bias, int64_t head, int64_t heads) {
    if (max_bias == 0) return 1;
    int64_t power = 1;
    while (2 * power <= heads) power *= 2;
    double rank = head < power ? (double)head + 1 : (double)(head - power) + 0.5;
    return (float)exp2(-max_bias * rank / (double)power);
}

/* exp(score - largest). Maxima start at -FLT_MAX, so a fully masked row gives zeros, not NaNs. */
static inline vf vf_weight(vf score, vf largest) {
    return vf_exp2((score - largest) * LOG2_E);
}

/* Raises `largest` to the largest score, replaces the scores by their weights, and returns the sum
   of those. The array has room up to a multiple of LANES. */
static inline float weigh_scores(float *scores, int64_t count, float *largest) {
    for (; count % LANES; count++) scores[count] = -INFINITY;
    vf maxima = vf_all(*largest), sums = {0};
    for (int64_t i = 0; i < count; i += LANES) maxima = vf_max(maxima, vf_load(scores + i));
    maxima = vf_all(*largest = vf_largest(maxima));
    for (int64_t i = 0; i < count; i += LANES) {
        vf weight = vf_weight(vf_load(scores + i), maxima);
        vf_store(scores + i, weight);
        sums += weight;
    }
    return vf_sum(sums);
}

static inline float inverse_or_zero(float sum) {
    return sum == 0 ? 0 : 1 / sum;
}

#endif
