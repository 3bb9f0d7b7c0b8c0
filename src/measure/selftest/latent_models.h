/* Test models with latent attention. Some have an indexer, and some an MTP layer as their drafter.
 */
#ifndef PS_MEASURE_SELFTEST_LATENT_MODELS_H
#define PS_MEASURE_SELFTEST_LATENT_MODELS_H

#include "measure/selftest/conformance.h"

/* As ps_test_model_at. */
const ps_test_model *ps_test_latent_model_at(ps_model_list list, size_t index);

#endif
