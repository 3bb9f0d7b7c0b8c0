#include "server/route.h"

const ps_route_entry ps_anthropic_routes[] = {{0}};
