/* The hub's list of a revision's files. */
#ifndef PS_FORMAT_HUB_LISTING_H
#define PS_FORMAT_HUB_LISTING_H

#include "format/hub/blob.h"

/* Sets the session's commit and snapshot. The keys of `files` are the paths in the commit, and the
 * caller releases it, whatever the result. */
ps_status ps_hub_request_listing(ps_hub_session *session, const char *revision, json_object **files,
                                 ps_error *error);

#endif
