/* The server as a whole. */
#ifndef PS_SERVER_SERVER_H
#define PS_SERVER_SERVER_H

#include "base/settings.h"

/* Called once, on a thread of its own. */
typedef ps_status ps_engine_loader(const ps_settings *settings, ps_engine **engine,
                                   ps_error *error);

/* Opens the port, logs "listening on http://HOST:PORT", loads the engine, and serves until SIGTERM,
 * SIGINT or SIGHUP. It ends the process itself if a thread can't be waited for: one that is stuck
 * in a step, or still loading. */
ps_status ps_server_run(const ps_settings *settings, ps_engine_loader *loader, ps_error *error);

#endif
