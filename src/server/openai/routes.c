#include "server/route.h"

const ps_route_entry ps_openai_routes[] = {{0}};
