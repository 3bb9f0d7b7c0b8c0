/* Memory that is set aside for libevent. When one of its small allocations fails, its HTTP code
 * crashes, stalls or leaves out a header. With the reserve it can still read a request and refuse
 * it. Any thread may use it. */
#ifndef PS_SERVER_HTTP_RESERVE_H
#define PS_SERVER_HTTP_RESERVE_H

/* Call it before anything else of libevent's. */
void ps_reserve_lend_to_libevent(void);
/* Takes the place of free() for what libevent returns. */
void ps_reserve_free(void *block);

#endif
