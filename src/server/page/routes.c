#include "server/route.h"

const ps_route_entry ps_page_routes[] = {{0}};
