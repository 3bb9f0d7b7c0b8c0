/* What --rope-scaling and --rope-scale ask for in place of a config's own scaling. */
#ifndef PS_FORMAT_STRETCH_H
#define PS_FORMAT_STRETCH_H

#include <stdbool.h>

/* Zeroed, it leaves the config as it is. */
typedef struct {
    int kind;         /* ps_rope_scaling */
    double scale;     /* 0: the config's */
    bool is_optional; /* a model that can't take it stays as it is, without an error */
    int context;      /* that the user asked for, or 0. It picks between longrope's two tables */
} ps_rope_stretch;

#endif
