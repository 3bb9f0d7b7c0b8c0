#include "server/route.h"

const ps_route_entry ps_responses_routes[] = {{0}};
