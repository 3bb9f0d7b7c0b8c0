/* How test_amd.c steers mock_hipblaslt.c. */
#ifndef PS_TESTS_MOCK_HIPBLASLT_H
#define PS_TESTS_MOCK_HIPBLASLT_H

/* An algorithm is a letter:
 *   g  is good: it sums each row in one order, which is not that of Penstock's kernel
 *   p  takes another order in one place of the longer calls
 *   c  takes another when a call has few rows
 *   n  takes another when the next row starts with a larger value
 *   w  is wrong: it leaves an input out
 *   s  succeeds and writes nothing
 *   f  fails
 *   x  needs a workspace */
typedef struct {
    const char *algorithms; /* in the order of the heuristic */
    int failing_call;       /* 1 for the next that doesn't destroy something; 0 for none */
    int refused_outputs;    /* there is no algorithm for a matrix of so many */
    int n_objects, n_products;
} mock_state;

#endif
