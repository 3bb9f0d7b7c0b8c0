#include "server/openai_error.h"
#include "server/pooling/pooling.h"

#define EMBEDS(reader)                                                                             \
    .is_post = true, .use = PS_USE_EMBED, .state_size = sizeof(ps_embeddings_state),               \
    .read = (reader), .update = ps_embeddings_update, .end = ps_embeddings_end,                    \
    .refuse = ps_openai_refuse
#define RERANKS                                                                                    \
    .is_post = true, .use = PS_USE_RERANK, .state_size = sizeof(ps_rerank_state),                  \
    .read = ps_rerank_read, .end = ps_rerank_end, .refuse = ps_openai_refuse

const ps_route_entry ps_pooling_routes[] = {
    {"/v1/embeddings", EMBEDS(ps_embeddings_read)},
    {"/embeddings", EMBEDS(ps_embeddings_read_llama)},
    {"/embedding", EMBEDS(ps_embeddings_read_llama)},
    {"/v1/rerank", RERANKS},
    {"/v2/rerank", RERANKS},
    {"/rerank", RERANKS},
    {"/v1/reranking", RERANKS},
    {"/reranking", RERANKS},
    {0},
};
