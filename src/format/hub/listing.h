/* The hub's list of a revision's files, and whether they make a model. */
#ifndef PS_FORMAT_HUB_LISTING_H
#define PS_FORMAT_HUB_LISTING_H

#include "format/hub/blob.h"

/* Sets the session's commit and snapshot. The caller releases the listing, whatever the result. */
ps_status ps_hub_request_listing(ps_hub_session *session, const char *revision,
                                 json_object **listing, ps_error *error);
bool ps_hub_is_listed(json_object *listing, const char *name);
ps_status ps_hub_check_is_model(json_object *listing, ps_error *error);
/* `shards` is from ps_hub_name_shards. */
ps_status ps_hub_check_shards(json_object *listing, json_object *shards, ps_error *error);

#endif
