/* Stands in for the allocator of the whole process, libraries included, and fails when told to.
 * Mapping memory and starting a thread count as allocations. Any thread may call these. */
#ifndef ALLOCATOR_H
#define ALLOCATOR_H

#include <stdbool.h>

/* Hears of each allocation, numbered from 1, and says whether it fails. Its own don't count. */
typedef bool allocator_judge(long number);

/* Starts the numbers again. With NULL nothing fails. */
void allocator_set_judge(allocator_judge *judge);
/* Numbers an allocation that is made in some other way, and sets errno if it is to fail. */
bool allocator_fails(void);

/* How many blocks, mappings, threads and file descriptors the process has. */
long allocator_count_held(void);

#endif
