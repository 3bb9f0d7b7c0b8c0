/* Moving about the document. Each JSON value has one node, which remembers where it is. */
#ifndef PS_TEXT_SCHEMA_NODES_H
#define PS_TEXT_SCHEMA_NODES_H

#include "text/schema/context.h"

ps_schema_node *ps_nodes_root(ps_schema_context *context, json_object *json);
/* NULL when `parent` is NULL or has no such member or item. A keyword that is null is absent. */
ps_schema_node *ps_nodes_keyword(ps_schema_context *context, const ps_schema_node *parent,
                                 const char *key);
ps_schema_node *ps_nodes_member(ps_schema_context *context, const ps_schema_node *parent,
                                const char *key);
ps_schema_node *ps_nodes_item(ps_schema_context *context, const ps_schema_node *parent,
                              size_t index);
/* What the schema's "$ref" points to, or NULL if it has none. */
ps_schema_node *ps_nodes_follow(ps_schema_context *context, const ps_schema_node *schema);

#endif
