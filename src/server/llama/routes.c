#include "server/route.h"

const ps_route_entry ps_llama_routes[] = {{0}};
